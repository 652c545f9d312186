"""What mkdocstrings needs to know of this package, as an extension of its reader, Griffe."""

import copy
import re

import griffe

_EXAMPLE = re.compile(r"(?m)^>>> .*(?:\n.+)*")


class Reference(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Examples stand in docstrings with no heading, where Markdown would read a quotation."""
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_class(self, *, cls, **_):
        for name, member in list(cls.members.items()):
            call = member.value if member.kind is griffe.Kind.ATTRIBUTE else None
            if isinstance(call, griffe.ExprCall) and call.function.canonical_name == "method":
                cls.set_member(name, _as_method(cls, name, call.arguments[0]))
        is_made_by_users = cls.name == "SAE" or cls.module.name == "classes"
        if not is_made_by_users and "__init__" in cls.members:
            cls.del_member("__init__")


def _as_method(cls, name, given):
    """An accessor's method is a function without its first argument, the snapshot."""
    # A method may have the name of its module, so the name is looked up outside the class.
    first, *others = str(given).split(".")
    function = cls.modules_collection.get_member([*cls.module.resolve(first).split("."), *others])
    function = function.final_target if function.is_alias else function
    parameters = griffe.Parameters(*map(copy.copy, list(function.parameters)[1:]))
    line = cls.members[name].lineno
    return griffe.Function(
        name, parameters=parameters, docstring=function.docstring, lineno=line, parent=cls
    )
