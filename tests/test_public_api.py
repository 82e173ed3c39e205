"""A released name or argument stays. Lines may be added to public_api.txt.

A line may only change by gaining a keyword or losing "abstract".
"""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

MODULES = (
    "",
    "utilities",
    "accelerators",
    "accelerators.cuda",
    "accelerators.device_utils",
    "accelerators.lightning",
    "accelerators.redirect",
    "accelerators.testing",
)
REGISTRY_METHODS = ("register", "get", "remove", "available_accelerators")


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def describe(path, value):
    if dataclasses.is_dataclass(value):
        yield from (f"{path}.{field.name}" for field in dataclasses.fields(value))
    elif inspect.isclass(value):
        yield f"{path} < {value.__base__.__name__}"
        if value.__name__ in ("Accelerator", "Reservation"):
            for name, member in inspect.getmembers(value, callable):
                if not name.startswith("_"):
                    marks = " on the class" * inspect.ismethod(member)
                    marks += " abstract" * getattr(member, "__isabstractmethod__", False)
                    yield f"{path}.{name}{signature(member)}{marks}"
    elif path.endswith("Registry"):
        yield from (f"{path}.{name}{signature(getattr(value, name))}" for name in REGISTRY_METHODS)
    else:
        yield path + (signature(value) if callable(value) else "")


def public_api():
    for name in MODULES:
        module = import_module(f"anydevice.{name}".rstrip("."))
        for export in module.__all__:
            if name or export not in import_module("anydevice.accelerators").__all__:
                yield from describe(f"{name or 'anydevice'}.{export}", getattr(module, export))


def test_the_public_api_is_the_released_one():
    assert sorted(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()
