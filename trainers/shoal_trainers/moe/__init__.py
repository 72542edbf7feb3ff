"""The released import path of the language-model trainer, which lives in `shoal_trainers.lm`."""
