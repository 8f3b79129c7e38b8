"""Prints, as JSON, each name in `tensorrt_bindings` with the signatures in its docstring."""

import json

import tensorrt_bindings


def describe_members(owner, prefix):
    for name in (name for name in dir(owner) if not name.startswith("_")):
        value = getattr(owner, name)
        if isinstance(value, property):
            yield prefix + name, ""
            if value.fset:
                yield f"{prefix}{name}=", value.fset.__doc__
        elif isinstance(value, type):
            yield prefix + name, value.__init__.__doc__
            if prefix.count(".") < 2:
                yield from describe_members(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value.__doc__ if callable(value) else ""


if __name__ == "__main__":
    print(json.dumps(dict(describe_members(tensorrt_bindings, ""))))
