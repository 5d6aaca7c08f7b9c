"""`lowtide.attach`: one line for the Hugging Face `Trainer`, and for TRL's.

The model is left as it is, so that it evaluates, generates and is saved as before. Only while the
trainer computes a training loss does a planned function take the place of its forward.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from lowtide import _backend, _torch
from lowtide._ir.sizes import expect_growth
from lowtide._options import Options
from lowtide._run.terms import Caller, Terms
from lowtide._torch import dynamo
from lowtide._trainers import fused_head, input_hooks

Trainer = TypeVar("Trainer")

# These score tokens for comparison with the loss's own scores, so they must round alike.
_SCORING = ("compute_ref_log_probs", "_get_per_token_logps_and_entropies")


def attach(trainer: Trainer, *, budget: str | float = "lean", **options: Any) -> Trainer:
    """Plan the model and the loss of each training step of `trainer`, and return it.

    `budget` and `options` are those of the backend. A second call replaces the first.
    """
    chosen = Options.parse({"budget": budget, **options})
    _check(trainer)
    input_hooks.drop_copies()
    for name in ("compute_loss", *_SCORING):
        if method := getattr(trainer, name, None):
            setattr(trainer, name, getattr(method, "_without_lowtide", method))
    _Attachment(trainer, chosen).install()
    return trainer


def _check(trainer: Any) -> None:
    if not hasattr(trainer, "compute_loss") or not isinstance(
        getattr(trainer, "model", None), nn.Module
    ):
        name = type(trainer).__name__
        raise TypeError(f"attach takes a transformers Trainer or one of TRL's, not a {name}")
    if trainer.args.torch_compile:
        raise ValueError("attach compiles by itself; leave out the trainer's torch_compile options")
    if trainer.args.n_gpu > 1:
        raise ValueError(
            f"this trainer would copy the model to {trainer.args.n_gpu} GPUs with DataParallel; "
            "start a process for each with torchrun, or pick one with CUDA_VISIBLE_DEVICES"
        )


class _Attachment:
    """The planned functions of one trainer."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self._head = trainer, fused_head.install()
        self._is_active = False

        def plan(function: Any, **told: Any) -> Callable[..., Any]:
            return _backend.compile_function(function, options, Caller(Terms(**told)))

        self._whole, self._loss_alone = plan(_call), plan(_call_for_loss)
        self._scores = plan(_call, trained_rank=2, skips_rows=True)

    def install(self) -> None:
        self._wrap("compute_loss", self._compute_loss)
        for name in filter(functools.partial(hasattr, self._trainer), _SCORING):
            self._wrap(name, self._score)

    def _wrap(self, name: str, around: Callable[..., Any]) -> None:
        original = getattr(self._trainer, name)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            if self._is_active or not self._trainer.model.training:
                return original(*args, **kwargs)
            self._is_active = True
            try:
                return around(original, *args, **kwargs)
            finally:
                self._is_active = False

        method._without_lowtide = original  # type: ignore[attr-defined]
        setattr(self._trainer, name, method)

    def _compute_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """The libraries' own losses are the model's, or are made from a few numbers for each token.

        Any other may read the logits, so it becomes part of the graph.
        """
        trainer, library = self._trainer, getattr(original, "__module__", "")
        is_own = trainer.compute_loss_func is None and trainer.label_smoother is None
        if is_own and library.startswith("trl.") and _has_fused_head(_unwrap(trainer.model)):
            return self._score(original, *args, **kwargs)
        wants_outputs = kwargs.get("return_outputs", args[2:3] == (True,))
        if is_own and library == "transformers.trainer" and not wants_outputs:
            with self._replacing_forwards(self._loss_alone):
                return original(*args, **kwargs)
        return self._whole(original, args, kwargs)

    def _score(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self._replacing_forwards(self._call_with_head):
            return original(*args, **kwargs)

    def _call_with_head(self, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._head is None or not fused_head.is_asked_for(kwargs):
            return self._whole(forward, args, kwargs)
        with self._head.labelled_by(kwargs):
            # TRL pads each batch to its own length. One plan for the longest serves them all.
            batch, length = kwargs["labels"].shape
            longest = max(getattr(self._trainer.args, "max_length", None) or 2 * length, length)
            for value in _torch.tree_leaves((args, kwargs)):
                if isinstance(value, Tensor) and value.shape[:2] == (batch, length):
                    _vary(value, batch, longest)
            return self._scores(forward, args, kwargs)

    @contextlib.contextmanager
    def _replacing_forwards(self, planned: Callable[..., Any]) -> Iterator[None]:
        models = (getattr(self._trainer, name, None) for name in ("model", "ref_model"))
        with contextlib.ExitStack() as stack:
            for model in {_unwrap(each) for each in models if isinstance(each, nn.Module)}:
                stack.enter_context(_replacing_forward(model, planned))
            yield


@contextlib.contextmanager
def _replacing_forward(model: nn.Module, planned: Callable[..., Any]) -> Iterator[None]:
    forward, own = model.forward, vars(model).get("forward")

    def put_back() -> None:
        vars(model).pop("forward", None) if own is None else vars(model).update(forward=own)

    @functools.wraps(forward)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        put_back()  # The trace must find the model as it is, or each step would compile anew.
        try:
            return planned(forward, args, kwargs)
        finally:
            vars(model)["forward"] = replacement

    vars(model)["forward"] = replacement
    try:
        yield
    finally:
        put_back()


def _unwrap(model: Any) -> Any:
    """The model inside the wrappers of DDP and PEFT, where TRL puts its head."""
    model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _has_fused_head(model: nn.Module) -> bool:
    function = getattr(model.forward, "__func__", model.forward)

    def takes_it(layer: Any) -> bool:
        code = getattr(layer, "__code__", None)
        return code is not None and "fused_lm_head" in code.co_varnames

    return takes_it(inspect.unwrap(function, stop=takes_it))


def _vary(tensor: Tensor, *bounds: int) -> None:
    """Its first dimensions will change from step to step, up to `bounds`."""
    expect_growth(tensor, bounds)
    dynamo.trace_symbolically(tensor, range(len(bounds)))


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _call_for_loss(function: Any, args: Any, kwargs: Any) -> Any:
    outputs = function(*args, **kwargs)
    if not isinstance(outputs, Mapping):
        return outputs[:1]
    return {"loss": outputs["loss"]} if "loss" in outputs else outputs
