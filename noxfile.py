"""Every task of the project. TORCH_VERSION and TORCH_INDEX_URL choose the torch to install."""

import os

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "virtualenv"

TORCH = os.environ.get("TORCH_VERSION") or "2.13.0"
LANES_WITHOUT_GPU = ("cpu", "meta", "sim")


def install(session: nox.Session, *packages: str) -> None:
    """torch comes first and alone, so that no other package's requirement chooses it."""
    index = os.environ.get("TORCH_INDEX_URL")
    session.install(f"torch=={TORCH}", *(["--index-url", index] if index else []))
    session.install("-e", ".", *packages)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests on cpu, meta and sim, or on `-- --device LANE`. Arguments go to pytest."""
    install(session)
    chosen = any(argument.startswith("--device") for argument in session.posargs)
    for lane in [[]] if chosen else [["--device", name] for name in LANES_WITHOUT_GPU]:
        # Arguments may select tests of one lane only, and pytest exits 5 where it finds none.
        codes = [0, 5] if session.posargs and not chosen else [0]
        options = ["-q", "-n", "auto", "--maxprocesses", "8", "--dist", "worksteal", *lane]
        session.run("pytest", *options, *session.posargs, success_codes=codes)


@nox.session
def check(session: nox.Session) -> None:
    """Judge the reference, or run `tensorlaws check` with the arguments given."""
    install(session)
    workers = str(min(os.cpu_count() or 1, 4))
    default = ["tensorlaws_impl.subjects", "-n", workers]
    session.run("tensorlaws", "check", *(session.posargs or default))


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and mypy on the source."""
    install(session, "ruff", "mypy")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


@nox.session
def field(session: nox.Session) -> None:
    """Judge other people's libraries. `-- --fast` checks a part against its baselines."""
    libraries = ("torchao==0.18.0", "optimum-quanto==0.2.7", "bitsandbytes==0.50.2")
    install(session, *libraries, "accelerate==1.16.0")
    # Only single files of these two are loaded, and ColossalAI would replace torch.
    originals = ("deepspeed==0.19.8", "colossalai==0.5.0")
    session.install("--no-deps", *originals, env={"DS_BUILD_OPS": "0"})
    session.run("python", "conformance/field/run.py", *session.posargs)


@nox.session
def smollm2(session: nox.Session) -> None:
    """Generate with SmolLM2-135M and train it, offloaded on sim."""
    install(session, ".[transformers]")
    session.run("python", "examples/smollm2.py", *session.posargs)
