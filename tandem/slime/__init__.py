"""What a hook that was written for slime imports, in place of slime's modules."""

from tandem.slime.generation import GenerateState, post
from tandem.slime.types import DynamicFilterOutput, Sample

__all__ = ["DynamicFilterOutput", "GenerateState", "Sample", "post"]
