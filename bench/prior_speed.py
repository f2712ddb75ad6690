"""The learned prior's speed and memory. Needs onnx and onnxruntime.

The peer is ONNX Runtime on one thread, with all its optimisations and the image's size fixed. It
runs only the network's convolutions, joined as in the network, and is given their inputs ready
made. `denoise` does all the rest as well: the pyramid, the inputs, the gates and the averaging.
"""

import time
import tracemalloc
from functools import partial
from importlib.resources import files
from unittest import mock

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from report import run, target

import pybernstop as bs
from pybernstop._kernels.network import LAYERS
from pybernstop.denoiser import denoise, network
from pybernstop.denoiser.network import DEPTHS, FEATURES, LEVELS

# The peer holds whole layers, and slows down on large images. It is spared those, as if it were
# given tiles of this side with no overlap.
PEER_SIDE = 512


def counts_of(side):
    rng = np.random.default_rng(side)
    return rng.poisson(np.kron(rng.gamma(2, 1, (side // 16, side // 16)), np.ones((16, 16))))


def peer(side, tiles):
    """A function that runs the network's convolutions in ONNX Runtime, on so many `tiles`."""
    with files("pybernstop.denoiser").joinpath("weights.npz").open("rb") as file:
        stored = {name: values.astype(np.float32) for name, values in np.load(file).items()}
    nodes = []

    def node(kind, *inputs, **options):
        nodes.append(helper.make_node(kind, inputs, [f"x{len(nodes)}"], **options))
        return nodes[-1].output[0]

    def conv(name, x):
        size = stored[f"{name}.weight"].shape[-1]
        options = {"strides": [2, 2]} if size == 2 else {"pads": [size // 2] * 4}
        kind = "ConvTranspose" if name.startswith("up") else "Conv"
        return node(kind, x, f"{name}.weight", f"{name}.bias", **options)

    def blocks(side, level, x):
        # A chain, with no gating or residual sum: they would cost the peer passes over memory.
        for index in range(DEPTHS[level]):
            for part in "gate", "first", "second":
                x = conv(f"{side}.{level}.{index}.{part}", x)
        return x

    skips, outputs = [], []
    for level in range(LEVELS):
        x = conv(f"enter.{level}", f"features{level}")
        x = node("Add", x, conv(f"down.{level - 1}", skips[-1])) if level else x
        skips.append(x := blocks("encode", level, x))
    for level in reversed(range(LEVELS)):
        x = blocks("decode", level, conv(f"up.{level}", x) if outputs else x)
        outputs.append(conv(f"leave.{level}", x))

    rng = np.random.default_rng(0)
    features = {
        f"features{level}": rng.standard_normal((1, FEATURES, side >> level, side >> level), "f4")
        for level in range(LEVELS)
    }
    joined = helper.make_graph(
        nodes,
        "convolutions",
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, x.shape) for n, x in features.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(values, name) for name, values in stored.items()],
    )
    model = helper.make_model(joined, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run_tiles():
        for _ in range(tiles):
            session.run(None, features)

    return run_tiles


def rounds_for(side):
    return max(2, 4096 // side)


def least_times(jobs, rounds, clock):
    """Each job's shortest time. They take turns, so that all meet the same machine."""
    times = np.empty((rounds, len(jobs)))
    for turn, index in np.ndindex(times.shape):
        start = clock()
        jobs[index]()
        times[turn, index] = clock() - start
    return times.min(axis=0)


def one_thread():
    """One thread, against ONNX Runtime running only the convolutions"""
    for side in 128, 256, 512, 1024, 2048, 4096:
        counts, peer_side = counts_of(side), min(side, PEER_SIDE)
        jobs = [partial(job, counts, workers=1) for job in (denoise, bs.reconstruct)]
        jobs.append(peer(peer_side, (side // peer_side) ** 2))
        times = least_times(jobs, rounds_for(side), time.process_time)
        prior, whole, theirs = times / side**2 * 1e9
        print(f"  {side}²: denoise {prior:.0f}, reconstruct {whole:.0f}, peer {theirs:.0f} ns/px")
        if side >= 256:
            target(f"{side}²: speed of denoise over the peer's", theirs / prior, at_least=2)
            target(f"{side}²: speed of reconstruct over the peer's", theirs / whole, at_least=2)


def instruction_sets():
    """The network's kernel for each instruction set, at 256²"""
    job = partial(denoise, counts_of(256))
    for name, kernel in LAYERS.items():
        with mock.patch.object(network, "LAYER", kernel):
            print(f"  {name}: {least_times([job], 10, time.process_time)[0] * 1e3:.1f} ms")


def two_threads():
    """The gain from a second thread"""
    for side in 128, 256, 512, 1024, 2048:
        counts = counts_of(side)
        jobs = [lambda n=n, c=counts: denoise(c, workers=n) for n in (1, 2)]
        one, two = least_times(jobs, rounds_for(side), time.perf_counter)
        target(
            f"{side}²: {one * 1e3:.0f} ms on one thread, over that on two", one / two, at_least=1.7
        )


def memory():
    """Peak memory beyond the counts and the weights (24 MB), on two threads"""
    denoise(np.ones(4096)), denoise(np.ones(1))  # loads the weights, both ways up
    for shape in (2048, 2048), (1024, 4096), (4096, 4096):
        counts = counts_of(4096)[: shape[0], : shape[1]].astype(np.uint8)
        for job in denoise, bs.reconstruct:
            tracemalloc.start()
            job(counts, workers=2)
            used = tracemalloc.get_traced_memory()[1] / counts.size
            tracemalloc.stop()
            target(f"{shape[0]}×{shape[1]}: {job.__name__}, bytes a pixel", used, at_most=100)


if __name__ == "__main__":
    run(__doc__, one_thread, instruction_sets, two_threads, memory)
