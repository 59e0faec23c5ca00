"""Lets a child process call into a module that its parent must not import."""

from pkgutil import resolve_name


def call(name, *arguments):
    return resolve_name(name)(*arguments)
