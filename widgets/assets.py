"""The JS and CSS of static/, each as one text.

anywidget takes a single module, which cannot import its neighbours. Linking them here saves a build step. It knows
the two forms that these files use: `import { a, b } from "./file.js"` and `export` before a declaration.
"""

import hashlib
import re
from pathlib import Path

_STATIC = Path(__file__).with_name("static")
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./([\w.]+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export (?=(?:function|class|const) (\w+))", re.MULTILINE)


def loader() -> str:
    return (_STATIC / "loader.js").read_text(encoding="utf-8")


def bundle() -> dict[str, str]:
    """What the loader loads."""
    texts = {"script": _script(), "styles": _styles()}
    return {**texts, "digest": hashlib.sha256("".join(texts.values()).encode()).hexdigest()}


def _script() -> str:
    linked: dict[str, str] = {}

    def link(name: str) -> None:
        source = (_STATIC / name).read_text(encoding="utf-8")
        for _, needed in _IMPORT.findall(source):
            if needed not in linked:
                link(needed)
        body = _EXPORT.sub("", _IMPORT.sub(r'const \1 = modules["\2"];', source))
        linked[name] = (
            f'modules["{name}"] = (() => {{\n{body}return {{ {", ".join(_EXPORT.findall(source))} }};\n}})();'
        )

    link("main.js")
    return "\n".join(["const modules = {};", *linked.values(), 'export const { render } = modules["main.js"];'])


def _styles() -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in sorted(_STATIC.glob("*.css")))
