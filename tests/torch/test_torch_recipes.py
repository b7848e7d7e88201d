"""The benchmark's recipes, at small sizes, get eager mode's gradients."""

import pytest
from eager import fresh_compiler as fresh_compiler
from eager import kernels_must_run as kernels_must_run

from benchmarks.harness.pytorch import PLAIN_EAGER
from benchmarks.harness.recipes import RECIPES, Trainer
from benchmarks.recipes import checked_gradients


def gradients(engine, name):
    trainer = Trainer(engine, is_small=True)
    RECIPES[name](trainer)()
    return trainer.gradients


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gets_eager_modes_gradients(name):
    checked_gradients(name, gradients("weldnn", name), gradients(PLAIN_EAGER, name), 1e-3)
