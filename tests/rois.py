"""ImageJ's ROI files, for the tests that read them."""

from roifile import ROI_TYPE, ImagejRoi, roiwrite


def rectangle(name, left, top, right, bottom, **fields):
    bounds = {"left": left, "top": top, "right": right, "bottom": bottom}
    return ImagejRoi(roitype=ROI_TYPE.RECT, name=name, **bounds, **fields)


def save_rois(path, *rois):
    if path.suffix == ".roi":
        roiwrite(path, *rois)
    else:
        roiwrite(path, rois, name=[f"{number}.roi" for number in range(len(rois))])
    return path
