"""Give every identifier that a program defines another name, and leave its lines where they are."""

import ast
import itertools
import re

# Words that a rule which goes by spelling would fall for.
WORDS = ("write", "save_sample", "cache", "append_log", "evict", "from_pretrained", "dump_grad")
SUFFIXES = ("", "_hooks", "_", "_maxsize")
FIXED = {"forward", "backward", "data", "add", "put"}  # which torch or a container asks for


def renamed(source):
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    variables = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    variables |= {n.arg for n in nodes if isinstance(n, ast.arg)}
    definitions = [n for n in nodes if isinstance(n, (ast.FunctionDef, ast.AsyncFunctionDef))]
    definitions += [n for n in nodes if isinstance(n, ast.ClassDef)]
    in_classes = [n for c in definitions if isinstance(c, ast.ClassDef) for n in c.body]
    members = {n.name for n in in_classes if n in definitions}
    for statement in in_classes:
        if statement not in definitions:
            members |= {n.id for n in ast.walk(statement) if _is_stored(n, ast.Name)}
    members |= {n.attr for n in nodes if _is_stored(n, ast.Attribute) and _is_on_self(n)}
    kept = {name for name in members if name.startswith("__") or name in FIXED}
    kept |= {n.name for n in nodes if isinstance(n, ast.ExceptHandler)}
    kept |= {n.asname or n.name for n in nodes if isinstance(n, ast.alias)}
    names = sorted((variables | members | {n.name for n in definitions}) - kept)
    styles = zip(itertools.cycle(WORDS), itertools.cycle(SUFFIXES))
    new = {
        name: f"{word}_{chr(97 + index % 26)}{chr(97 + index // 26)}{suffix}"
        for index, (name, (word, suffix)) in enumerate(zip(names, styles, strict=False))
    }

    lines, places = source.split("\n"), set()
    for node in nodes:
        if isinstance(node, (ast.Name, ast.arg)):
            places.add((node.lineno, node.col_offset, getattr(node, "id", None) or node.arg))
        elif isinstance(node, ast.Attribute) and node.attr in members:
            places.add((node.end_lineno, node.end_col_offset - len(node.attr), node.attr))
        elif node in definitions:
            column = re.search(r"(def|class) ", lines[node.lineno - 1]).end()
            places.add((node.lineno, column, node.name))
    for number, column, name in sorted(places, reverse=True):
        line = lines[number - 1]
        lines[number - 1] = line[:column] + new.get(name, name) + line[column + len(name) :]
    return "\n".join(lines)


def _is_stored(node, kind):
    return isinstance(node, kind) and isinstance(node.ctx, ast.Store)


def _is_on_self(attribute):
    return getattr(attribute.value, "id", "") == "self"
