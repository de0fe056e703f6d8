"""What the build chooses. Each test configures the project with a mock nvidia-smi, and compiles nothing."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import moesaic

ROOT = Path(__file__).parents[2]
SEARCH_PATH = [str(Path(sys.executable).parent), *os.get_exec_path()]
TOOLS = {name: shutil.which(name, path=os.pathsep.join(SEARCH_PATH)) for name in ("cmake", "ninja", "nvcc")}
MISSING = [name for name, path in TOOLS.items() if path is None]
BUILD_SETTING = re.compile(r"CUDA|TORCH_CUDA|CMAKE_|MAKE|MFLAGS")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)}")]


class Tree:
    """A build folder, on a machine whose cards and environment the test chooses."""

    def __init__(self, folder):
        self.folder, self.bin, self.build = folder, folder / "bin", folder / "build"
        self.bin.mkdir()
        for name in ("cmake", "ninja"):
            (self.bin / name).symlink_to(TOOLS[name])
        self.cutlass = folder / "site/cutlass_library/source/include"
        (self.cutlass / "cute/arch").mkdir(parents=True)
        (self.cutlass / "cute/arch/mma_sm80.hpp").touch()

    def run(self, command, cards=(), path=SEARCH_PATH, **variables):
        """The command's output on one line, since CMake wraps its messages."""
        answer = f"printf '%s\\n' {' '.join(cards)}" if cards else "echo No devices were found; exit 6"
        (self.bin / "nvidia-smi").write_text(f"#!/bin/sh\n{answer}\n")
        (self.bin / "nvidia-smi").chmod(0o755)
        environment = {name: value for name, value in os.environ.items() if not BUILD_SETTING.match(name)}
        environment |= {"PATH": os.pathsep.join([str(self.bin), *path]), **variables}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        output = " ".join((done.stdout + done.stderr).split())
        if done.returncode:
            raise RuntimeError(output)
        return output

    def configure(self, *options, **machine):
        """Options of earlier runs are forgotten. The compilers, which take longest to identify, are kept."""
        forget = ["-UMOESAIC_*", "-UCMAKE_CUDA_ARCHITECTURES", "-UCMAKE_IGNORE_PATH", "-USKBUILD"]
        always = ["-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", f"-DMOESAIC_CUTLASS_INCLUDE_DIR={self.cutlass}"]
        cmake = [self.bin / "cmake", "-S", ROOT, "-B", self.build, "-G", "Ninja"]
        return self.run([*cmake, *forget, *always, *options], **machine)

    def configure_as_make_run(self, **machine):
        overrides = [f"BIN={self.bin}", f"BUILD={self.build}", "CMAKE_ARGS="]
        recipe = subprocess.check_output(["make", "--dry-run", "run", *overrides], cwd=ROOT, text=True)
        command = shlex.split(next(line for line in recipe.splitlines() if " -S " in line))
        return self.configure(*(word for word in command if word.startswith("-D")), **machine)

    def commands(self):
        """Each source file's compiler command."""
        entries = json.loads((self.build / "compile_commands.json").read_text())
        return {Path(entry["file"]): entry["command"] for entry in entries}

    def portable_commands(self):
        commands = self.commands().items()
        return [text for file, text in commands if file.suffix == ".cu" and not file.stem.endswith("_sm90")]

    def code(self):
        """What the portable kernels are compiled to: sm_ for machine code, and compute_ for PTX."""
        chosen = {" ".join(re.findall(r",code=(\w+)", command)) for command in self.portable_commands()}
        assert len(chosen) <= 1
        return chosen.pop() if chosen else None


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return Tree(tmp_path_factory.mktemp("tree"))


@pytest.fixture
def blackwell():
    if "sm_120" not in subprocess.check_output([TOOLS["nvcc"], "--list-gpu-code"], text=True):
        pytest.skip("needs nvcc 12.8")


def test_a_build_without_nvcc_says_why_and_recovers_once_the_toolkit_is_named(tmp_path):
    tree, toolkit = Tree(tmp_path), Path(TOOLS["nvcc"]).resolve().parents[1]
    with_nvcc = [folder for folder in SEARCH_PATH if Path(folder, "nvcc").exists()]
    path = [folder for folder in SEARCH_PATH if folder not in with_nvcc]
    if shutil.which("c++", path=os.pathsep.join(path)) is None:
        pytest.skip("nvcc cannot leave the PATH without the C++ compiler")
    hidden = f"-DCMAKE_IGNORE_PATH={';'.join(['/usr/local/cuda/bin', *with_nvcc])}"

    assert "for the CPU alone, because nvcc was not found" in tree.configure(hidden, path=path)
    assert tree.code() is None
    assert "nvcc was not found" in tree.commands()[ROOT / "src/core/backend.cpp"]  # for `moesaic info`
    with pytest.raises(RuntimeError, match="MOESAIC_CUDA is ON, but nvcc was not found"):
        tree.configure(hidden, "-DMOESAIC_CUDA=ON", path=path)

    (tmp_path / "toolkit").symlink_to(toolkit)
    tree.configure(hidden, path=path, cards=["8.0"], CUDA_HOME=str(tmp_path / "toolkit"))
    assert tree.code() == "sm_80 compute_80"
    assert f"{tmp_path}/toolkit/bin/nvcc" in tree.portable_commands()[0]


# The ids avoid the word that selects the GPU tests.
@pytest.mark.parametrize(
    ("name", "value", "code"),
    [
        pytest.param("CUDAARCHS", "86;90-real", "sm_86 compute_86 sm_90a", id="environment"),
        pytest.param("CUDAARCHS", "native", "sm_89 compute_89", id="environment-native"),
        pytest.param("TORCH_CUDA_ARCH_LIST", "7.5 8.0;9.0+PTX", "sm_80 sm_90a compute_90", id="torch"),
        pytest.param("TORCH_CUDA_ARCH_LIST", "Ampere", "sm_80 sm_86 compute_86", id="torch-name"),
        pytest.param("CMAKE_CUDA_ARCHITECTURES", "80-virtual;90a-real", "compute_80 sm_90a", id="cmake"),
        pytest.param("CMAKE_CUDA_ARCHITECTURES", "native", "sm_89 compute_89", id="cmake-native"),
        pytest.param("MOESAIC_CUDA_ARCHITECTURES", "80;90a-real", "sm_80 compute_80 sm_90a", id="ours"),
    ],
)
def test_each_usual_way_to_name_architectures_is_honoured(tree, name, value, code):
    if name.endswith("_ARCHITECTURES"):
        output = tree.configure(f"-D{name}={value}", cards=["8.9"])
    else:
        output = tree.configure(cards=["8.9"], **{name: value})
    assert tree.code() == code
    assert f"To choose otherwise, set {name}" in output


def test_an_option_overrides_the_environment(tree):
    tree.configure("-DCMAKE_CUDA_ARCHITECTURES=86-real", CUDAARCHS="80", TORCH_CUDA_ARCH_LIST="9.0")
    assert tree.code() == "sm_86"


@pytest.mark.parametrize(
    ("value", "message"),
    [("75", "need sm_80 or later"), ("sm90", "got `sm90`"), ("native", "nvidia-smi lists none")],
)
def test_unusable_architectures_are_refused(tree, value, message):
    with pytest.raises(RuntimeError, match=message):
        tree.configure(CUDAARCHS=value)


@pytest.mark.parametrize(("value", "expected"), [("80;90", {"sm_90a"}), ("80;90-virtual", set())])
def test_hoppers_own_kernels_are_compiled_for_it_alone(tree, value, expected):
    tree.configure(CUDAARCHS=value)
    commands = " ".join(text for file, text in tree.commands().items() if file.stem.endswith("_sm90"))
    assert set(re.findall(r",code=(\w+)", commands)) == expected
    assert ("MOESAIC_WITH_SM90" in tree.portable_commands()[0]) == bool(expected)


def test_blackwell_cards_get_machine_code(tree, blackwell):
    tree.configure(cards=["12.0", "10.0"])
    assert tree.code() == "sm_100 compute_100 sm_120"


def test_a_card_that_is_newer_than_nvcc_gets_ptx(tree):
    assert "no machine code for sm_990" in tree.configure(cards=["99.0"])
    assert tree.code() == "compute_90"


def test_make_run_builds_for_this_machines_cards_alone(tree):
    output = tree.configure_as_make_run(cards=["9.0", "8.6", "9.0", "7.5"])
    assert tree.code() == "sm_86 sm_90a"
    assert "for 86-real 90a-real (this machine's cards). To choose otherwise, set CUDAARCHS" in output


def test_make_run_without_a_card_builds_for_the_cpu_unless_cards_are_named(tree):
    output = tree.configure_as_make_run()
    assert tree.code() is None
    assert "for the CPU alone, because nvidia-smi listed no card" in output and "CUDAARCHS=90" in output
    tree.configure_as_make_run(CUDAARCHS="90")
    assert tree.code() == "sm_90a compute_90"


def test_pip_without_a_card_builds_for_all_with_the_headers_that_it_installed(tree, blackwell):
    site = tree.folder / "site"
    (site / "nvidia_cutlass-4.dist-info").mkdir()
    as_pip = ["-DSKBUILD=2", f"-DPython_EXECUTABLE={sys.executable}", "-DMOESAIC_CUTLASS_INCLUDE_DIR="]
    assert "every supported card" in tree.configure(*as_pip, PYTHONPATH=str(site))
    assert tree.code() == "sm_80 sm_89 sm_90a sm_100 compute_100 sm_120"
    assert str(tree.cutlass) in tree.portable_commands()[0]


def test_the_version_is_written_once(tree):
    tree.configure("-DMOESAIC_CUDA=OFF")
    release = re.match(r"\d+\.\d+\.\d+", moesaic.__version__)[0]
    assert f'set(PACKAGE_VERSION "{release}")' in (tree.build / "moesaicConfigVersion.cmake").read_text()
    for name in ("CMakeLists.txt", "pyproject.toml"):
        assert not re.search(rf"(?<![\d.]){re.escape(release)}", (ROOT / name).read_text()), name
