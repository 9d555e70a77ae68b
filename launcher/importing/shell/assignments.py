"""`X=…`, arrays, and `export` with its kin."""

from launcher.importing import deferred
from launcher.importing.command import ASSIGNMENT
from launcher.importing.shell.state import Items
from launcher.importing.shell.syntax import Assignment, Declaration
from launcher.importing.shell.words import Words, position


def assign(words: Words, node: Assignment) -> None:
    words.scope.assign(node.name, _new_items(words, node))


def _new_items(words: Words, node: Assignment) -> Items:
    items = dict(words.scope.variables.get(node.name, {}))
    if node.items is None:
        at = position(words, node.name, node.index)
        before = items.get(at, deferred.reference(node.name) if node.name.endswith("PATH") else "")
        return items | {at: (before if node.appends else "") + words.text(node.value)}
    items = items if node.appends else {}
    for index, word in node.items:
        if index is None:
            items |= {str(at): field for at, field in enumerate(words.fields(word), len(items))}
        else:
            items[position(words, node.name, index)] = words.text(word)
    return items


def declare(words: Words, node: Declaration) -> None:
    scope, keyword, letters = words.scope, node.keyword, ""

    def introduce(name: str, value: str | Items | None) -> None:
        if scope.shadowed and keyword in ("local", "declare", "typeset") and "g" not in letters:
            scope.shadowed[-1].setdefault(name, scope.variables.get(name))
            value = {} if value is None else value
        if value is not None:
            scope.assign(name, value)
        if keyword == "export" and "n" in letters:
            scope.exported.discard(name)
        elif keyword == "export" or "x" in letters:
            scope.exported.add(name)

    for argument in node.arguments:
        if isinstance(argument, Assignment):
            if "A" in letters:
                scope.associative.add(argument.name)
            introduce(argument.name, _new_items(words, argument))
            continue
        for field in words.fields(argument):  # A field may be an option, a name, or a part of `export $(cat .env)`.
            if field.startswith("-"):
                letters += field
            elif found := ASSIGNMENT.fullmatch(field):
                introduce(found[1], found[2])
            elif source := deferred.unknown_in(field):
                scope.trace.notes.append(f"the variables that {scope.where} takes from {source}: add them by hand")
            elif field.isidentifier():
                if "A" in letters:
                    scope.associative.add(field)
                introduce(field, None)
