"""Every task of the project. TORCH_VERSION and TORCH_INDEX_URL choose the torch to install."""

import itertools
import os
from typing import Any

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "virtualenv"

TORCH = os.environ.get("TORCH_VERSION") or "2.13.0"
LANES_WITHOUT_GPU = ("cpu", "meta", "sim")
# Other people's offload engines, for the field trials and the benchmarks.
ENGINES = (
    "accelerate==1.16.0",
    "diffusers==0.43.0",
    "compressed-tensors==0.21.0",
    "ramtorch==1.11.0",
)


def install(session: nox.Session, *packages: str, extra: str = "") -> None:
    """torch comes first and alone, so that no other package's requirement chooses it."""
    index = os.environ.get("TORCH_INDEX_URL")
    session.install(f"torch=={TORCH}", *(["--index-url", index] if index else []))
    session.install("-e", f".[{extra}]" if extra else ".", *packages)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests on cpu, meta and sim, or on `-- --device LANE`. Arguments go to pytest."""
    run_pytest(session)


@nox.session
def sweep(session: nox.Session) -> None:
    """Run the slow tests, and all cases of those that `tests` samples. Arguments as for that."""
    run_pytest(session, "--sweep")


def run_pytest(session: nox.Session, *own_options: str) -> None:
    install(session, extra="jobs")
    chosen = any(argument.startswith("--device") for argument in session.posargs)
    on_gpu = any(argument in ("cuda", "--device=cuda") for argument in session.posargs)
    workers = "1" if on_gpu else "8"  # they would share the GPUs
    options = ["-q", "-n", "auto", "--maxprocesses", workers, "--dist", "worksteal", *own_options]
    # Options may select tests of one lane only, and pytest exits 5 where it finds none.
    codes = [0, 5] if (session.posargs or own_options) and not chosen else [0]
    for lane in [[]] if chosen else [["--device", name] for name in LANES_WITHOUT_GPU]:
        session.run("pytest", *options, *lane, *session.posargs, success_codes=codes)


@nox.session
def check(session: nox.Session) -> None:
    """Judge the reference, or run `tensorlaws check` with the arguments given."""
    install(session)
    workers = str(min(os.cpu_count() or 1, 4))
    default = ["tensorlaws_impl.subjects", "-n", workers]
    session.run("tensorlaws", "check", *(session.posargs or default))


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and mypy and import-linter on the source."""
    install(session, "ruff", "mypy", "import-linter>=2.18")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    for package in ("conformance", "impl"):
        session.run("lint-imports", f"{package}/.importlinter")


@nox.session
def field(session: nox.Session) -> None:
    """Judge other people's libraries. `-- --fast` checks a part against its baselines."""
    libraries = ("torchao==0.18.0", "optimum-quanto==0.2.7", "bitsandbytes==0.50.2")
    install(session, *libraries, *ENGINES, "cloudpickle", "pyvers<0.3", extra="jobs")
    # Only parts of these are loaded, and what they depend on would replace torch.
    originals = ("deepspeed==0.19.8", "colossalai==0.5.0", "monai==1.6.2")
    classes = ("tensordict==0.16.2", "geoopt==0.5.1")
    session.install("--no-deps", *originals, *classes, env={"DS_BUILD_OPS": "0"})
    # torchvision's compiled ops need another torch, so it stays off the path of other libraries.
    apart = os.path.join(session.virtualenv.location, "apart")
    session.install("--no-deps", "--upgrade", "--target", apart, "torchvision==0.28.0")
    session.run("python", "conformance/field/run.py", *session.posargs)


@nox.session
def smollm2(session: nox.Session) -> None:
    """Generate with SmolLM2-135M and fine-tune it, offloaded on sim."""
    install(session, "torchao==0.18.0", extra="transformers")
    for example in ("smollm2.py", "smollm2_lora.py"):
        session.run("python", f"examples/{example}", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Run the reference's benchmarks on the working tree: all, or some as in `-- -k hooks`."""
    install(session, *ENGINES, extra="transformers")
    session.run("python", "-m", "scripts.bench_figures", *session.posargs)


@nox.session
def figures(session: nox.Session) -> None:
    """Measure the tables of docs/benchmarks.md and rewrite them: all, or some as in `-- hooks`."""
    install(session, *ENGINES, extra="transformers")
    session.run("python", "-m", "scripts.bench_figures", "--write", *session.posargs)


def asv(session: nox.Session, command: str, *arguments: str, **options: Any) -> None:
    """Run asv, which installs torch in .asv/env. BENCH_MACHINE names this machine in results."""
    session.install("asv>=0.6.5", "virtualenv")
    name = os.environ.get("BENCH_MACHINE")
    machine = ["--machine", name] if name else []
    session.run("asv", "machine", "--yes", *machine, silent=True)
    if index := os.environ.get("TORCH_INDEX_URL"):
        session.env["PIP_EXTRA_INDEX_URL"] = index
    session.run("asv", command, "--show-stderr", *machine, *arguments, **options)


@nox.session(name="asv-run")
def asv_run(session: nox.Session) -> None:
    """Benchmark commits with asv: the tip of main, or a range as in `-- main~5..main`."""
    asv(session, "run", *session.posargs)


@nox.session(name="asv-continuous")
def asv_continuous(session: nox.Session) -> None:
    """Compare `-- BASE HEAD [asv's options]`, by default main and HEAD. Fails on a regression."""
    named = list(itertools.takewhile(lambda word: not word.startswith("-"), session.posargs))
    if len(named) > 2:
        session.error("give at most two commits, BASE and HEAD, and then asv's options")
    commits = [*named, *["main", "HEAD"][len(named) :]]
    peeled = [f"{name}^{{commit}}" for name in commits]  # a tag has a hash of its own
    hashes = str(session.run("git", "rev-parse", *peeled, external=True, silent=True)).split()
    if len(set(hashes)) == 1:
        session.error(f"{' and '.join(commits)} are one commit, and asv measures commits only")
    # asv exits 1 for a slower time, and 2 even if only the base fails. So the gate decides.
    asv(session, "continuous", *commits, *session.posargs[len(named) :], success_codes=[0, 1, 2])
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    options = ["--summary", summary] if summary else []
    install(session)  # the gate is that of `tensorlaws bench`
    session.run("python", "scripts/bench_gate.py", *hashes, *options)


@nox.session(name="asv-publish")
def asv_publish(session: nox.Session) -> None:
    """Build the page of all results so far in .asv/html."""
    session.install("asv>=0.6.5", "virtualenv")
    session.run("asv", "publish", *session.posargs)
