"""The layers of cuda_src, checked on the text of its files. No compiler is needed."""

import graphlib
import re

from attnkit.device.cuda_compiler import SOURCE_ROOT

# From the bottom up. A file may include its own folder and any lower layer, but not another folder of its layer.
LAYERS = [
    {"base"},
    {"ptx"},
    {"common"},
    {"fragments"},
    {"flash", "mma", "hopper"},
    {"wide", "fp8"},
    {"forward", "backward", "decode", "jvp", "stats", "cache", "layers", "tools"},
    {"sparse"},
    {"attnkit.cuh"},
    {"attnkit_tma.cuh", "draft.cu"},
]
LEVELS = {folder: level for level, folders in enumerate(LAYERS) for folder in folders}
CODE = {
    path.relative_to(SOURCE_ROOT).as_posix(): re.sub(r"//.*", "", path.read_text("utf-8"))
    for path in SOURCE_ROOT.rglob("*.cu*")
}
INCLUDES = {file: re.findall(r'#\s*include\s*"(?!generated/)(.+)"', code) for file, code in CODE.items()}


def folder_of(file):
    # docs/own-kernels.md tells users to replace this header by its path, so it cannot move to its layer's folder.
    return "fragments" if file == "common/fragment_softmax.cuh" else file.split("/")[0]


def test_every_file_has_a_layer_and_every_include_is_a_header():
    assert set(map(folder_of, CODE)) == set(LEVELS)
    assert {header for headers in INCLUDES.values() for header in headers} <= {x for x in CODE if x.endswith(".cuh")}


def test_includes_go_down_the_layers():
    for file, headers in INCLUDES.items():
        for header in headers:
            upper, lower = folder_of(file), folder_of(header)
            assert upper == lower or LEVELS[upper] > LEVELS[lower], f"{file} includes {header}"


def test_includes_make_no_circle():
    graphlib.TopologicalSorter(INCLUDES).prepare()


def test_inline_assembly_is_only_in_ptx():
    assert {folder_of(file) for file, code in CODE.items() if re.search(r"\b(__)?asm(__)?\b", code)} == {"ptx"}
