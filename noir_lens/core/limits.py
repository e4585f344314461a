"""The largest inputs that are accepted. Anything past them is refused before work starts."""

MAX_LABELS = 100
MAX_TRAIN_EXAMPLES = 5_000
MIN_TRAIN_PER_CLASS = 2
MAX_TEXT_CHARACTERS = 10_000_000
MAX_FILE_BYTES = 2**28
MAX_ROUNDS = 5
