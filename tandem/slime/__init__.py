"""The names that a hook written for slime imports in place of slime's modules. `Sample` is slime's name."""

from tandem.slime.generation import GenerateState, post
from tandem.slime.types import DynamicFilterOutput
from tandem.slime.types import SlimeSample as Sample

__all__ = ["DynamicFilterOutput", "GenerateState", "Sample", "post"]
