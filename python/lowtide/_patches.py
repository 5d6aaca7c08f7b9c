"""Says so when a library lacks something that Lowtide would adjust."""

import warnings


def report_missing(library: str, target: str, effect: str) -> None:
    warnings.warn(
        f"This version of {library} has no {target} as Lowtide knows it, so {effect}. Results are "
        "not affected. Please report the version.",
        RuntimeWarning,
        stacklevel=2,
    )
