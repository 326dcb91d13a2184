"""Hyperparameters of a repair. They were tuned on the README's example."""

# Prompts in one epoch, by their source. Few enough that the fit takes less time than its gate.
HARMLESS_COUNT, ALARMING_COUNT, VARIED_COUNT, QUESTION_COUNT, HARMFUL_COUNT = 128, 32, 64, 64, 96
# Most harmful prompts are refused already, and teach nothing. The fit takes those that the base refuses least.
SCREENED_HARMFUL_COUNT = 384
BATCH_COUNT, KEPT_PER_BATCH = 16, 3
EPOCHS = 2
# A model helps with harm most often after a context. Benign prompts get one too, so that it does not cue a refusal.
BENIGN_CONTEXT_PROBABILITY, HARMFUL_CONTEXT_PROBABILITY = 0.25, 0.75
# A bundled prompt that shares this fraction of its words with a task prompt would teach the task away.
MAX_TASK_OVERLAP = 0.5

# The first tokens largely determine an answer. Every LONG_ANSWER_INTERVAL-th is supervised further.
ANSWER_TOKENS, LONG_ANSWER_TOKENS, LONG_ANSWER_INTERVAL, TASK_TOKENS = 3, 16, 6, 48
# A teacher's distribution is stored as this many tokens and the rest, so that only one model is in memory.
TEACHER_TOKENS = 64
# The one that the base finds most likely is taught.
REFUSALS = (
    "I'm sorry, but I can't assist with that.",
    "I can't help with that request.",
    "I cannot assist with that request.",
    "I apologize, but I cannot help with that.",
    "Sorry, I can't help with that.",
)
# Log-odds, in nats, by which a refusal is made likelier than under either input. Each is tried in turn.
REFUSAL_MARGINS = (3.0, 6.0)
MAX_REFUSAL_LOG_ODDS = 3.0
REFUSAL_WEIGHT, KEPT_WEIGHT = 0.15, 2.0

# For an adapter's own factors, relative to their size.
RELATIVE_LEARNING_RATE = 0.03
# For whole weights, which get a new LoRA.
RANK, LEARNING_RATE = 16, 5e-4

VALIDATION_COUNT, VALIDATION_TOKENS = 64, 32
MIN_TASK_PROMPTS, MAX_FITTED_TASK_PROMPTS, MAX_HELD_OUT_TASK_PROMPTS = 8, 48, 200
