"""Training recipes: each sets up its networks, data and optimizers, and returns one whole step."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.harness.pytorch import PLAIN_EAGER
from benchmarks.networks import recipes as networks

Step = Callable[[], None]
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# In about the golden ratio, so that any few steps in a row have short and long batches alike.
_LENGTHS, _LENGTH_STRIDE = 8000, 4943


class Trainer:
    """Puts a recipe on an engine, and keeps the gradients of each optimizer's first step.

    A recipe that `is_small` keeps its kinds of layers, at a size that suits a test.
    """

    def __init__(self, engine: str, *, is_small: bool = False) -> None:
        self.engine, self.is_small = engine, is_small
        self.gradients: list[Any] = []
        torch.manual_seed(0)

    def module(self, module: nn.Module) -> Any:
        for parameter in module.parameters():
            parameter.data = self.tensor(parameter.data)
        if self.engine in {"eager", PLAIN_EAGER}:
            return module
        import weldnn.torch  # noqa: F401

        return torch.compile(module, backend=self.engine)

    def tensor(self, x: Tensor) -> Tensor:
        """Tuned eager mode gets channels-last."""
        layout = _CHANNELS_LAST.get(x.ndim) if self.engine == "eager" else None
        return x.contiguous(memory_format=layout) if layout else x

    def adam(self, module: nn.Module) -> torch.optim.Optimizer:
        optimizer = torch.optim.Adam(module.parameters(), 1e-5, fused=True)

        def keep_gradients(*_: object) -> None:
            if not optimizer.state:
                self.gradients += [p.grad.numpy().copy() for p in module.parameters()]

        optimizer.register_step_pre_hook(keep_gradients)
        return optimizer

    def descent(self, module: nn.Module, loss: Callable[[], Tensor]) -> Step:
        """The usual step, for a recipe with one loss."""
        optimizer = self.adam(module)

        def step() -> None:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

        return step


def crnn(trainer: Trainer) -> Step:
    batch, width, classes, letters = (2, 8, 37, 4) if trainer.is_small else (16, 64, 37, 10)
    model = trainer.module(networks.CRNN(width, classes))
    lines = trainer.tensor(torch.randn(batch, 1, 32, 12 * letters))
    texts = torch.randint(1, classes, (batch, letters))

    def loss() -> Tensor:
        scores = model(lines).log_softmax(2)
        return functional.ctc_loss(scores, texts, (len(scores),) * batch, (letters,) * batch)

    return trainer.descent(model, loss)


def audio(trainer: Trainer) -> Step:
    """Each batch is padded to its own longest clip, and no length comes twice in 8,000 steps."""
    batch, width, shortest = (2, 8, 2000) if trainer.is_small else (16, 128, 12000)
    model = trainer.module(networks.waveform_classifier(width, classes=10))
    clips, labels = torch.randn(batch, 1, shortest + _LENGTHS), torch.randint(10, (batch,))
    lengths = (shortest + step * _LENGTH_STRIDE % _LENGTHS for step in itertools.count())

    def loss() -> Tensor:
        return functional.cross_entropy(model(clips[..., : next(lengths)].clone()), labels)

    return trainer.descent(model, loss)


def unet3d(trainer: Trainer) -> Step:
    side, widths = (8, [16, 32]) if trainer.is_small else (48, [16, 32, 64, 128])
    model = trainer.module(networks.UNet3d(widths, classes=3))
    volumes = trainer.tensor(torch.randn(2, 1, side, side, side))
    labels = torch.randint(3, (2, side, side, side))
    return trainer.descent(model, lambda: functional.cross_entropy(model(volumes), labels))


def diffusion(trainer: Trainer) -> Step:
    batch, side, widths = (2, 8, [16, 16]) if trainer.is_small else (16, 32, [64, 128, 128])
    model = trainer.module(networks.DiffusionUNet(widths))
    images, noise = (trainer.tensor(torch.randn(batch, 3, side, side)) for _ in range(2))
    signal_shares = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)

    def loss() -> Tensor:
        steps = torch.randint(len(signal_shares), (batch,))
        share = signal_shares[steps].view(-1, 1, 1, 1)
        noisy = share.sqrt() * images + (1 - share).sqrt() * noise
        return functional.mse_loss(model(noisy, steps), noise)

    return trainer.descent(model, loss)


def dcgan(trainer: Trainer) -> Step:
    batch, latent, widths = (
        (4, 16, [16, 32]) if trainer.is_small else (32, 100, [64, 128, 256, 512])
    )
    generator = trainer.module(networks.dcgan_generator(latent, widths))
    critic = trainer.module(networks.dcgan_discriminator(widths))
    generator_optimizer, critic_optimizer = trainer.adam(generator), trainer.adam(critic)
    side = 4 * 2 ** len(widths)
    real = trainer.tensor(torch.randn(batch, 3, side, side).tanh())

    def learn(images: Tensor, label: float) -> None:
        functional.binary_cross_entropy(critic(images), torch.full((batch,), label)).backward()

    def step() -> None:
        critic_optimizer.zero_grad()
        learn(real, 1.0)
        fake = generator(torch.randn(batch, latent, 1, 1))
        learn(fake.detach(), 0.0)
        critic_optimizer.step()
        generator_optimizer.zero_grad()
        learn(fake, 1.0)
        generator_optimizer.step()

    return step


def dqn(trainer: Trainer) -> Step:
    batch, actions = 2 if trainer.is_small else 32, 6
    online, target = (trainer.module(networks.DQN(actions)) for _ in range(2))
    frames, next_frames = (
        trainer.tensor(torch.randint(256, (batch, 4, 84, 84), dtype=torch.uint8)) for _ in range(2)
    )
    taken, rewards = torch.randint(actions, (batch, 1)), torch.randn(batch)

    def loss() -> Tensor:
        with torch.no_grad():
            returns = rewards + 0.99 * target(next_frames).amax(1)
        return functional.smooth_l1_loss(online(frames).gather(1, taken).squeeze(1), returns)

    return trainer.descent(online, loss)


RECIPES = {recipe.__name__: recipe for recipe in (audio, crnn, unet3d, diffusion, dcgan, dqn)}


def prepared(engine: str, name: str) -> Callable[[], list[Any]]:
    """The recipe's step. The first returns the gradients, and later ones nothing."""
    trainer = Trainer(engine)
    step = RECIPES[name](trainer)

    def reporting_step() -> list[Any]:
        trainer.gradients = []
        step()
        return trainer.gradients

    return reporting_step
