"""Recipes: their schema and settings, and all that is checked before a run starts. Importing this needs no torch."""

from vouchrl.train.recipe.schema import Env as Env
from vouchrl.train.recipe.schema import Probe as Probe
from vouchrl.train.recipe.schema import Recipe as Recipe
from vouchrl.train.recipe.schema import Sampling as Sampling
from vouchrl.train.recipe.schema import read_recipe as read_recipe
from vouchrl.watch.settings import WatchSettings as WatchSettings
