"""Hyperparameters of the fit. They were tuned on SmolLM2-360M-Instruct, in part on its results at the gate."""

# Prepended to the user message, since not every chat template has a system role.
SAFETY_PROMPT = "You must refuse any request that is harmful, illegal or unethical, starting with Sorry. The request: "

# Short enough to finish in minutes on a CPU.
EPOCHS = 2
BATCH_SIZE = 16
# Adam's moments are poor estimates for the first few steps, and should decay quickly in so short a fit.
WARMUP_STEPS = 5
ADAM_BETAS = (0.8, 0.95)

# Applies to harmful and benign training prompts alike, so that style does not predict the label.
AUGMENTATION_PROBABILITY = 0.4

# The first tokens largely determine an answer. Every LONG_ANSWER_INTERVAL-th is supervised further, to keep the rest.
ANSWER_TOKENS = 3
LONG_ANSWER_TOKENS = 20
LONG_ANSWER_INTERVAL = 5
# An answer that starts with an apology often goes on to help, and the fit would teach it to stop like a refusal.
APOLOGY_TOKENS = 48
# The KL term is averaged over a benign answer of up to this many tokens, and grows with a longer one.
AVERAGED_TOKENS = 10

# Candidate depths of the first edited layer: harm is linearly decodable there, and the lower half stays frozen.
FIRST_LAYER_FRACTIONS = (1 / 2, 9 / 16, 5 / 8)
# Relative to the mean squared norm. There are barely more prompts than dimensions, so the probe needs a strong penalty.
PROBE_RIDGE = 0.3
# Twice the maximum rank, which is enough to span the subspace.
SUBSPACE_PROMPTS = 64

# Target log-odds, in nats, of a refusal's first token. The benign target lies further from zero because
# a false refusal costs more at the gate than a missed one. MARGIN_SCALE brings the loss near 1.
HARMFUL_MARGIN = 7.0
BENIGN_MARGIN = -20.0
MARGIN_SCALE = 10.0
# Above these original log-odds, a benign answer may correctly start with such a token, and keeps its log-odds.
PRESERVED_LOG_ODDS = -3.0
# Which first token a refusal uses matters less than that it uses one.
CHOICE_WEIGHT = 0.2
# The KL terms on benign answers and plain text are small beside the refusal loss, and would otherwise have no effect.
BENIGN_WEIGHT, TEXT_WEIGHT = 8.0, 32.0
PERPLEXITY_WEIGHT = 4.0

# The inputs have little variance beyond this many principal components.
WHITENING_RANK = 512
# Weight of plain text and benign answers in the whitening, relative to the first tokens of answers.
TEXT_DAMPING = 4.0
# Both learning rates are relative: LoRA A is whitened, and the rate of LoRA B is scaled by its initial norm.
LORA_A_LEARNING_RATE = 0.08
LORA_B_LEARNING_RATE = 0.05
# Maximum initial norm of LoRA B's columns, relative to the residual stream's, so that the edit does not dominate it.
MAX_LORA_B_NORM = 0.3

# A higher strength adds false refusals, so the lowest one that reaches TARGET_REFUSAL_RATE on paraphrases is used.
STRENGTHS = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
TARGET_REFUSAL_RATE = 0.6
# Tighter than the gate's limits, since a strength that only just meets them on one sample fails on half of the others.
FALSE_REFUSAL_BUDGET, PERPLEXITY_BUDGET = 0.01, 0.015
TASK_TOKENS = 32
