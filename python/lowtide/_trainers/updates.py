"""The update of a trainer's weights, and what its plans are told of that."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lowtide import _backend
from lowtide._options import Options
from lowtide._run.terms import Caller, Terms
from lowtide._run.updates import offload, pinned, resuming
from lowtide._run.updates.offload import Division
from lowtide._trainers import placement
from lowtide._trainers.loop import Loop, unwrap


class Updates(Caller):
    """Those of one trainer. They replace any that it had."""

    def __init__(self, trainer: Any, options: Options, kinds: frozenset[str]) -> None:
        """`kinds` go to the host: the weights at once, and the state when there is an optimizer."""
        if "weights" in kinds and options.budget == "lean":
            # To keep within its time, `lean` would hold weights on the device, whether or not they
            # fit there. Only `auto` looks at what is free.
            options = replace(options, budget="auto")
        self._trainer, self._options, self._kinds = trainer, options, kinds
        self._loop: Loop | None = None
        self._host: pinned.Host | None = None
        self._division = Division()
        earlier = find_updates(trainer)
        placement.check(trainer, kinds, options)
        if "weights" in kinds:
            models = placement.gather_models(trainer)
            self._division = offload.place_weights(kinds, options, models)[1]
        if kinds:
            self._host = offload.find_host(trainer.args.device, options)
        if earlier:
            earlier._withdraw(kinds)
        super().__init__(self._division.state_terms(pinned.is_pinned))
        self._originals = {name: getattr(trainer, name) for name in ("train", "prediction_step")}
        self._install()

    def compile(
        self, function: Callable[..., Any], *, draws_as_eager: bool = False, **told: Any
    ) -> Callable[..., Any]:
        """Plan a part of the trainer's step. `told` are fields of `Terms`."""
        options = replace(self._options, rng="eager") if draws_as_eager else self._options
        make = functools.partial(_backend.compile_function, function, caller=_Part(self, told))
        if not self._kinds:
            return make(options)
        find = functools.cache(make)

        def planned(*args: Any, **kwargs: Any) -> Any:
            """What is left of the host's budget is known only once there is an optimizer."""
            left = options.host_budget - self.division.total
            return find(replace(options, host_budget=left))(*args, **kwargs)

        return planned

    @property
    def division(self) -> Division:
        """What lives on the host."""
        stepper = self._loop and self._loop.stepper
        return stepper.offload.division if stepper and stepper.offload else self._division

    @property
    def terms(self) -> Terms:
        return self._find_caller().terms if self._loop and self._loop.stepper else self._terms

    @property
    def can_give_way(self) -> bool:
        return bool(self._loop and self._loop.stepper) and self._find_caller().can_give_way

    def give_way(self) -> None:
        self._find_caller().give_way()

    def _find_caller(self) -> Caller:
        assert self._loop and self._loop.stepper
        return self._loop.stepper.early

    def _install(self) -> None:
        train, predict = self._originals.values()

        @functools.wraps(train)
        def run(*args: Any, **kwargs: Any) -> Any:
            if placement.has_ranks(self._trainer):
                return train(*args, **kwargs)
            self._loop = Loop(self._trainer, self._options, self._kinds)
            try:
                return self._loop.run(lambda: train(*args, **kwargs))
            finally:
                self._division, self._loop = self.division, None

        vars(run)["_lowtide_updates"], self._trainer.train = self, run
        if "weights" in self._kinds:
            self._trainer.prediction_step = placement.keeping_no_casts()(predict)

    def _withdraw(self, staying: frozenset[str]) -> None:
        """Leave the trainer as it was, but for the kinds that are `staying` on the host."""
        trainer, leaving = self._trainer, self._kinds - staying
        trainer.train = self._originals["train"]
        if "weights" in self._kinds:
            trainer.prediction_step = self._originals["prediction_step"]
        if self._host and "weights" in leaving:
            for model in placement.gather_models(trainer):
                self._host.move_weights([model], list(model.parameters()), pins=False)
        if self._host and "optimizer" in leaving and trainer.optimizer:
            resuming.bring_back(unwrap(trainer.optimizer), self._host)


def find_updates(trainer: Any) -> Updates | None:
    """Those of the latest `attach`."""
    return getattr(trainer.train, "_lowtide_updates", None)


class _Part(Caller):
    """The terms of the whole step, with what is known of one planned function."""

    def __init__(self, whole: Caller, told: dict[str, Any]) -> None:
        self._whole, self._told = whole, told

    @property
    def terms(self) -> Terms:
        return replace(self._whole.terms, **self._told)

    @property
    def can_give_way(self) -> bool:
        return self._whole.can_give_way

    def give_way(self) -> None:
        self._whole.give_way()
