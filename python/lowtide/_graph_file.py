"""What every front end writes alike in a graph file."""

from dataclasses import dataclass

VERSION = 2


@dataclass(frozen=True)
class Origin:
    """The module and the line of the user's code that made a node."""

    module: str = ""
    file: str = ""
    line: int = 0


def string(text: str) -> str:
    def escape(byte: int) -> str:
        return chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:02X}"

    return '"' + "".join(map(escape, text.encode(errors="replace"))) + '"'


def location(origin: Origin, within: str = "") -> str:
    """In a layer's body, the module's path goes on from that of the module it is `within`."""
    place = f"{string(origin.file)}:{origin.line}:0" if origin.file else "unknown"
    path = string(origin.module.removeprefix(within))
    return f"loc({path}({place}))" if origin.module else f"loc({place})"
