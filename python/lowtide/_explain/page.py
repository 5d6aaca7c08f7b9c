"""A plan as one self-contained HTML page."""

import bisect
import json
from importlib import resources

from lowtide._explain import diagnosis, names
from lowtide._explain.report import Report, Setting


def render_page(report: Report, setting: Setting) -> str:
    found = diagnosis.diagnose(report, setting)
    origins: dict[str, int] = {}
    blocks = []
    for block, address in zip(report.blocks, _find_addresses(report), strict=True):
        value = block.values[0]
        origin = names.locate(report.steps[value.first].origin)
        is_saved = block.first <= report.end_of_forward < block.last
        kind = 2 if block.values[-1].is_gradient else int(is_saved)
        label = origins.setdefault(f"{value.type}\n{origin}", len(origins))
        blocks.append([block.first, block.last, address, block.bytes, kind, label])
    data = {
        "found": found,
        "summary": diagnosis.summarize(found),
        "held": [size + report.library_bytes for size in report.held],
        "eager": [size + report.library_bytes for size in report.eager_profile],
        "endOfForward": report.end_of_forward,
        "blocks": blocks,
        "copies": [[copy.first, copy.last, copy.is_to_host] for copy in report.copies],
        "labels": list(origins),
    }
    # Names come from the user's model. Without `<` they cannot end the script that holds them.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    template = resources.files("lowtide._explain").joinpath("page.html").read_text(encoding="utf-8")
    return template.replace("__DATA__", text)


def _find_addresses(report: Report) -> list[int]:
    """Offsets are within segments. To draw one map, each allocation takes the lowest free range."""
    spans = [
        *report.segments,
        *((b.first, b.last, b.padded if b.segment < 0 else 0) for b in report.blocks),
    ]
    starts = [0] * len(spans)
    taken: list[tuple[int, int, int]] = []  # Start, end and last step, by start.
    for index in sorted(range(len(spans)), key=lambda index: (spans[index][0], -spans[index][1])):
        first, last, size = spans[index]
        if size == 0:
            continue
        taken, start = [each for each in taken if each[2] >= first], 0
        for begin, end, _ in taken:
            if begin - start >= size:
                break
            start = end
        starts[index] = start
        bisect.insort(taken, (start, start + size, last))
    return [
        starts[block.segment] + block.offset if block.segment >= 0 else starts[index]
        for index, block in enumerate(report.blocks, len(report.segments))
    ]
