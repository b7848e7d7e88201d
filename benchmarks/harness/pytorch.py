"""PyTorch modules under weldnn's backend, and under PyTorch's own engines at their best."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.harness import TUNED_MALLOC, Entrant, Options
from benchmarks.harness.photographs import photograph_batch
from benchmarks.networks import FINE_TUNED, build, find

ENGINES = ("weldnn", "eager", "inductor")
PLAIN_EAGER = "eager, channels-first"
TRAINED = ("resnet18", "resnet50", "mobilenetv2")
BATCH = 16
Call = Callable[[], Any]


def usual_batch(network: str) -> int:
    return BATCH // 2 if network in FINE_TUNED else BATCH


def engines(options: Options) -> tuple[str, ...]:
    """`--engines` counts if it names only these."""
    return options.engines if set(options.engines) <= set(ENGINES) else ENGINES


def entrant(engine: str, prepare: Callable[..., Call], *arguments: Any) -> Entrant:
    """weldnn gets neither the tuned allocator nor channels-last: its users change one line."""
    environment = {} if engine.startswith("weldnn") else TUNED_MALLOC
    return Entrant(engine, partial(prepare, engine, *arguments), environment)


def set_up(engine: str, network: str, batch: int, **options: Any) -> tuple[Any, Any]:
    """The module, in evaluation mode, and images. `options` are for `torch.compile`."""
    import torch

    torch.manual_seed(0)
    module = build(network)
    torch.manual_seed(0)
    size, is_published = find(network).size, find(network).published
    x = (
        torch.tensor(photograph_batch(batch, size))
        if is_published
        else torch.randn(batch, 3, *size)
    )
    if engine.startswith("weldnn"):  # a further word only tells two entrants apart
        import weldnn.torch  # noqa: F401

        engine = "weldnn"
    elif engine != PLAIN_EAGER:
        module.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    if engine not in {"eager", PLAIN_EAGER}:
        options |= {"fallback_random": True} if engine == "inductor" else {}  # eager mode's draws
        module = torch.compile(module, backend=engine, options=options)
    return module, x


def sgd_step(
    engine: str, network: str, batch: int, autocast: bool = False, frozen_share: float = 0
) -> Callable[..., Any]:
    """A step returns the module's output, and the norm of each filter's gradient.

    It may be given a smaller height and width. The first `frozen_share` of tensors is frozen.
    """
    import torch

    module, images = set_up(engine, network, batch)
    parameters = [*module.train().parameters()]
    learning = parameters[int(frozen_share * len(parameters)) :]
    for parameter in parameters[: -len(learning)]:
        parameter.requires_grad_(False)
    optimizer = torch.optim.SGD(learning, 1e-4, momentum=0.9, fused=True)
    steps = 0

    def step(*size: int) -> Any:
        nonlocal steps
        optimizer.zero_grad()
        x = images[..., : size[0], : size[1]].clone() if size else images
        with torch.autocast("cpu", enabled=autocast):
            y = module(x).float()
        labels = torch.arange(y[:, 0].numel()).view_as(y[:, 0]) % y.shape[1]
        torch.nn.functional.cross_entropy(y, labels).backward()
        optimizer.step()
        steps += 1
        if steps > 1:  # only the first is checked
            return None
        return y.detach().numpy(), [float(p.grad.norm()) for p in learning if p.ndim > 1]

    return step
