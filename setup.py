from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

settings = ConfigParser(default_section="shared")
settings.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
setup(
    description=settings["DEFAULT"]["description"],
    install_requires=settings["DEFAULT"]["requirements"].split(),
    extras_require={name: needs.split() for name, needs in settings["extras"].items()},
)
