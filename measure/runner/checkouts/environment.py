"""The "checkout" environment: each commit's own source on top of the libraries that are already installed."""

import shutil
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path
from typing import Any

from asv.environment import Environment, EnvironmentUnavailable, get_env_name

from longwatch.measure.runner.worker.messages import AHEAD_VARIABLE, Checkout

_THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class CheckoutEnvironment(Environment):
    """An empty venv whose path lists the checkout, then the site-packages of the Python that runs asv.

    Listing a folder in a .pth file does not run that folder's own .pth files, so an editable install of the working
    tree cannot leak in. Nothing is built, which suits projects in pure Python.
    """

    tool_name = "checkout"
    matches_python_fallback = False

    def __init__(self, conf: Any, python: str, requirements: dict[str, str], tagged_env_vars: dict[Any, str]) -> None:
        if not self.matches(python) or requirements:
            raise EnvironmentUnavailable(
                f'The "checkout" environment is Python {_THIS_PYTHON} with the installed libraries: '
                'for other versions, choose an environment_type such as "virtualenv".'
            )
        self._requirements = requirements  # the base class reads it before it sets it
        super().__init__(conf, python, requirements, tagged_env_vars)

    @classmethod
    def matches(cls, python: str) -> bool:
        return python == _THIS_PYTHON

    @property
    def checkout(self) -> Checkout:
        return Checkout(Path(self._build_root), self._source, self.installed_commit_hash, _ahead(self))

    def check_presence(self) -> bool:
        same_python = Path(self._path, "bin", "python").resolve() == Path(sys.executable).resolve()
        libraries = self._site_packages / "2-libraries.pth"
        return same_python and libraries.is_file() and libraries.read_text() == _libraries()

    def install_project(self, conf: Any, repo: Any, commit_hash: str) -> None:
        if self.installed_commit_hash == commit_hash:
            return
        self._set_installed_commit_hash(None)
        # A run that was killed inside git leaves its lock behind. We hold the environment's own lock, so it is stale.
        if Path(self._build_root, ".git", "index.lock").exists():
            shutil.rmtree(self._build_root)
        self.checkout_project(repo, commit_hash)
        (self._site_packages / "1-project.pth").write_text(f"{self._source}\n")
        self._set_installed_commit_hash(commit_hash)

    def run(self, args: list[str], **kwargs: Any) -> Any:
        return self.run_executable("python", args, **kwargs)

    def _setup(self) -> None:
        venv.create(self._path, symlinks=True)
        (self._site_packages / "2-libraries.pth").write_text(_libraries())

    @property
    def _source(self) -> Path:
        return source_folder(Path(self._build_root, self._repo_subdir))

    @property
    def _site_packages(self) -> Path:
        return Path(sysconfig.get_path("purelib", "venv", {"base": self._path}))


def source_folder(project: Path) -> Path:
    return project / "src" if (project / "src").is_dir() else project


def series_environment(conf: Any, env: Any, is_working_tree: bool) -> str:
    """`--python=same` has the libraries of the checkout environment, so the two can be compared."""
    if is_working_tree and conf.environment_type == CheckoutEnvironment.tool_name and env._executable == sys.executable:
        return str(get_env_name(CheckoutEnvironment.tool_name, _THIS_PYTHON, {}, env._tagged_env_vars))
    return str(env.name)


def put_ahead(env: Any, folder: Path | None) -> None:
    """Has any of asv's environments find the packages in `folder` before its own, for as long as this process lives."""
    env._global_env_vars.pop(AHEAD_VARIABLE, None)
    if folder:
        env._global_env_vars[AHEAD_VARIABLE] = str(folder)
        # asv takes PYTHONPATH off a benchmark's path. Without the variable, this line does nothing.
        line = f"import os, sys; sys.path[:0] = filter(None, [os.environ.get({AHEAD_VARIABLE!r})])\n"
        for site_packages in _site_folders(env):
            (site_packages / "0-longwatch-pins.pth").write_text(line)


def library_folders(env: Any) -> list[str]:
    """Where an environment's own packages are."""
    if isinstance(env, CheckoutEnvironment):
        return _libraries().splitlines()
    return list(map(str, _site_folders(env)))


def versions_ahead(env: Any) -> dict[str, str]:
    found = metadata.distributions(path=[str(folder)]) if (folder := _ahead(env)) else ()
    return {one.name.lower(): one.version for one in found}


def _ahead(env: Any) -> Path | None:
    return Path(folder) if (folder := env._global_env_vars.get(AHEAD_VARIABLE)) else None


def _site_folders(env: Any) -> list[Path]:
    return list(Path(env._path).glob("lib/*/site-packages"))


def _libraries() -> str:
    return "".join(f"{folder}\n" for folder in sys.path if Path(folder).name in ("site-packages", "dist-packages"))
