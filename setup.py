"""`models/` lies beside the package and ships inside it, which pyproject.toml cannot discover."""

from setuptools import find_packages, setup

models = [f"conjmc.{name}" for name in find_packages(include=["models*"])]
setup(
    packages=[*find_packages(include=["conjmc*"]), *models],
    package_dir={"conjmc": "conjmc", "conjmc.models": "models"},
)
