"""ImageJ's ROIs as labels."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from roifile import ROI_SUBTYPE, ROI_TYPE, ImagejRoi
from rois import rectangle, save_rois

import pybernstop as bs

HERE = Path(__file__).parent


def test_every_kind_of_area_has_the_pixels_that_imagej_gives_it():
    # ImageJ 1.53t wrote the ROIs, and listed their pixels with Roi.getContainedPoints.
    rois = bs.read_rois(HERE / "RoiSet.zip", (48, 64))
    with np.load(HERE / "roi_pixels.npz") as file:
        for label, (name, expected) in enumerate(zip(rois.names, file["inside"], strict=True), 1):
            assert expected.any()
            np.testing.assert_array_equal(np.equal(rois.layers, label).any(0), expected, name)


def test_rois_that_touch_share_a_layer_and_those_that_overlap_are_refused_as_one_image(tmp_path):
    touching = rectangle("a", 0, 0, 2, 2), rectangle("b", 2, 0, 4, 1)
    rois = bs.read_rois(save_rois(tmp_path / "a.zip", *touching), (2, 4))
    assert bs.measure([[1, 1, 5, 7], [1, 1, 0, 0]], rois.labels).mean.tolist() == [1, 6]
    rois = bs.read_rois(
        save_rois(tmp_path / "b.zip", *touching, rectangle("c", 1, 0, 3, 1)), (2, 4)
    )
    assert [layer[0].tolist() for layer in rois.layers] == [[1, 1, 2, 2], [0, 3, 3, 0]]
    with pytest.raises(ValueError, match="'c' overlaps"):
        _ = rois.labels


def test_a_point_selects_the_nearest_pixel_as_imagej_measures_it(tmp_path):
    points = ImagejRoi.frompoints([[1.7, 2.3], [4.2, 5.8], [-3.0, 1.0], [30.0, 1.0]])
    points.roitype = ROI_TYPE.POINT
    labels = bs.read_rois(save_rois(tmp_path / "a.roi", points), (10, 10)).labels
    assert np.flatnonzero(labels).tolist() == [22, 64]


def test_rois_without_pixels_are_named_in_a_warning_and_keep_their_numbers(tmp_path):
    line = ImagejRoi(roitype=ROI_TYPE.LINE, name="line", x2=3, y2=3, right=3, bottom=3)
    text = rectangle("text", 0, 0, 3, 3, subtype=ROI_SUBTYPE.TEXT, text="note")
    others = line, text, rectangle("far", 9, 9, 12, 12)
    path = save_rois(tmp_path / "a.zip", *others, rectangle("edge", -2, 2, 1, 9))
    with pytest.warns(bs.DataWarning, match="left out: line, text, far$"):
        labels = bs.read_rois(path, (3, 3)).labels
    assert labels.tolist() == [[0, 0, 0], [0, 0, 0], [4, 0, 0]]
    with pytest.raises(ValueError, match="none of its ROIs is an area"):
        bs.read_rois(save_rois(tmp_path / "b.zip", *others), (3, 3))


@pytest.mark.parametrize(
    ("axes", "positions", "planes"),
    [
        ("TYX", [{"position": 2}, {"position": 2}], None),
        ("CYX", [{"position": 1}, {"position": 2}], None),
        ("YX", [{"position": 1}, {"position": 2}], None),
        ("TYX", [{"position": 1}, {"position": 3}], [[0], [2]]),
        ("ZYX", [{"z_position": 3}, {"z_position": 2}], [[2], [1]]),
        ("TCYX", [{"position": 3}, {"position": 4}], [[0], [1]]),
        ("TZYX", [{"t_position": n, "z_position": 2} for n in (1, 2)], [[0], [1]]),
        ("ZTYX", [{"position": 2}, {"position": 7}], [[1, 0], [0, 2]]),
    ],
)
def test_rois_hold_for_a_whole_stack_unless_drawn_on_different_planes(
    tmp_path, recwarn, axes, positions, planes
):
    drawn = (rectangle(str(x), x, 0, x + 1, 1, **given) for x, given in enumerate(positions))
    like = bs.Measurement(np.zeros((3,) * len(axes)), calibration=bs.Calibration(axes))
    labels = bs.read_rois(save_rois(tmp_path / "a.zip", *drawn), like).labels
    found = [np.argwhere(labels == label).tolist() for label in (1, 2)]
    assert found == [[[*plane, 0, x]] for x, plane in enumerate(planes or [[], []])]
    assert len(recwarn) == bool(planes)


def test_other_members_of_an_archive_are_skipped_and_damage_is_refused(tmp_path):
    content = rectangle("", 0, 0, 1, 1).tobytes()
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("set/cell 1.roi", content)
        archive.writestr("__MACOSX/set/._cell 1.roi", "")
        archive.writestr("notes.txt", "")
    assert bs.read_rois(tmp_path / "a.zip", (2, 2)).names == ["cell 1"]
    for name in "b.roi", "b.zip":
        (tmp_path / name).write_bytes(content[:30])
        with pytest.raises(ValueError, match=f"cannot read .*{name}"):
            bs.read_rois(tmp_path / name, (2, 2))
