"""Finds every example in README.md and docs/, and runs it, compiles it or finds it in the sources.

- Python runs in its page's namespace, on each back end, or as a program if it has a `__main__`.
- C++ that includes a host header compiles as the body of a function.
- Other C, C++, CUDA and CMake is an excerpt of a source file. A line of `...` stands for any lines.
- JSON runs as workloads of `pagewarp bench`.

It also follows every link, and every page that the sources name.
"""

import os
import re
import subprocess
import sys
import textwrap
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from support.activation import may_activate
from support.ranks import LOOPBACK

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^ *(```+|~~~+) *(\w*)[^\n]*\n(.*?)^ *\1$", re.MULTILINE | re.DOTALL)
HUB_MODEL = re.compile(r'(from_pretrained\(\s*)"[^"]+"')
HOST_INCLUDE = re.compile(r"^#include <pagewarp/\w+\.hpp>$", re.MULTILINE)

# What the C++ examples take as given.
GIVEN = """
pagewarp::Tensor q, k, v, out, lse, grad_out, grad_q, grad_k, grad_v, x, weights, y, offs, sizes,
    a_addresses, a_strides, b_addresses, b_strides, out_addresses, out_strides, codes, scales,
    packed_down, ids, gate_up, down, preactivation, grad_x, index_q, index_cache, cache, slots,
    table, lengths;
pagewarp::Device device;
pagewarp::Workspace workspace;
void *device_memory, *device_scratch, *stream;
"""


class Block(NamedTuple):
    page: Path
    line: int  # Of the opening fence.
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def kind(self):
        if self.language == "python":
            return "program" if "__main__" in self.text else "python"
        if self.language == "cpp" and HOST_INCLUDE.search(self.text):
            return "call"
        if self.language in ("c", "cpp", "cuda", "cmake"):
            return "excerpt"
        # Pictures, and commands that install, download or start a server.
        return "prose" if self.language in ("", "text", "sh", "console") else self.language


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(page, text.count("\n", 0, fence.start()) + 1, fence[2], textwrap.dedent(fence[3]))
        for fence in FENCE.finditer(text)
    ]


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def each(kind):
    return pytest.mark.parametrize("block", [b for b in BLOCKS if b.kind == kind], ids=str)


def test_no_block_escapes():
    assert {b.kind for b in BLOCKS} == {"program", "python", "call", "excerpt", "json", "prose"}
    for page in PAGES:
        assert "```" not in FENCE.sub("", page.read_text(encoding="utf-8")), page.name


@contextmanager
def group_of_one(folder):
    with mock.patch.dict(os.environ, LOOPBACK):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def with_a_tiny_model(source, folder):
    if not HUB_MODEL.search(source):
        return source
    from support import small_models  # transformers is slow to import.

    small_models.models("qwen3_moe", "cpu")[1].save_pretrained(folder / "model")
    return HUB_MODEL.sub(lambda call: call[1] + repr(str(folder / "model")), source)


@pytest.mark.parametrize(
    "page", sorted({b.page for b in BLOCKS if b.kind == "python"}), ids=lambda page: page.name
)
def test_python(device, page, tmp_path):
    names = {}
    surroundings = {
        "distributed.md": group_of_one(tmp_path),
        "pytorch.md": may_activate(device),
    }
    with surroundings.get(page.name, nullcontext()):
        for block in (b for b in BLOCKS if b.page == page and b.kind == "python"):
            source = block.text.replace('"cuda"', f'"{device}"').replace(".cuda()", f".{device}()")
            source = "\n" * block.line + with_a_tiny_model(source, tmp_path)  # For tracebacks.
            exec(compile(source, page, "exec"), names)
            for name, value in names.items():
                if torch.is_tensor(value):
                    assert value.float().isfinite().all(), f"{name} after {block}"


@each("program")
def test_program(block, tmp_path):
    """A program chooses its own devices, and checks its own results."""
    (tmp_path / "example.py").write_text(block.text)
    environment = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = sys.executable, tmp_path / "example.py"
    printed = subprocess.check_output(command, env=environment, timeout=300, text=True)
    assert printed
    if block.page.name == "distributed.md":
        assert printed.count("agrees with one process") == 2


@each("call")
def test_call_compiles(block):
    includes, body = "\n".join(HOST_INCLUDE.findall(block.text)), HOST_INCLUDE.sub("", block.text)
    source = f"{includes}{GIVEN}void example() {{\n{body}}}\n"
    flags = "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'include'}", "-x", "c++", "-"
    compiler = os.environ.get("CXX", "g++").split()
    result = subprocess.run([*compiler, *flags], input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def bare_lines(text):
    """Without indentation or blank lines, and with a newline on both sides of each."""
    return "".join(f"\n{line.strip()}\n" for line in text.splitlines() if line.strip())


@cache
def sources():
    suffixes = ".c", ".h", ".cpp", ".hpp", ".cu", ".cuh"
    return [
        bare_lines(path.read_text(encoding="utf-8"))
        for folder in ("examples", "tests", "include", "src")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in suffixes or path.name == "CMakeLists.txt"
    ]


@each("excerpt")
def test_excerpt_is_in_a_source_file(block):
    pieces = bare_lines(block.text).split("\n...\n")
    pattern = re.compile(".*?".join(map(re.escape, pieces)), re.DOTALL)
    assert any(map(pattern.search, sources())), f"no source file has the lines of {block}"


@each("json")
def test_workloads(block, tmp_path):
    (tmp_path / "w.jsonl").write_text(block.text)
    options = "--workloads", tmp_path / "w.jsonl", "--device", "cpu", "--out", tmp_path
    command = sys.executable, "-m", "pagewarp", "bench", *options
    count = len(block.text.splitlines())
    printed = subprocess.check_output(command, encoding="utf-8")
    assert f"over {count} of {count} workloads" in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def prose(path):
        return FENCE.sub("", path.read_text(encoding="utf-8"))

    for path, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text(encoding="utf-8").split("## Manual")[1]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


def test_pages_that_the_sources_name_exist():
    named = {page for source in sources() for page in re.findall(r"docs/[\w-]+\.md", source)}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
