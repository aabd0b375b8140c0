"""Hands the requirements, extras and commands of settings.ini to setuptools; the rest is in pyproject.toml."""

from configparser import ConfigParser

from setuptools import setup

settings = ConfigParser(default_section="")
settings.read("settings.ini", encoding="utf-8")
main, extras = (
    {key: text.strip().splitlines() for key, text in settings.items(part)} for part in ("DEFAULT", "extras")
)

setup(
    install_requires=main["requirements"],
    extras_require=extras,
    entry_points={"console_scripts": main["console_scripts"]},
)
