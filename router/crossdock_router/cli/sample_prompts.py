"""Prompts for the demo and for `parity`."""

CHAT_PROMPTS = (
    "In one sentence, what does a load balancer do?",
    "Suggest a name for a bakery by the sea.",
    "Why is the sky blue? Keep it short.",
    "Give me one tip for writing clear commit messages.",
)

# Each with a word that a right answer contains.
EVAL_QUESTIONS = (
    ("What is the capital of France?", "paris"),
    ("What is the capital of Japan?", "tokyo"),
    ("What is the capital of Italy?", "rome"),
    ("What is the capital of Egypt?", "cairo"),
    ("Which planet is the largest in the solar system?", "jupiter"),
    ("Which planet is called the red planet?", "mars"),
    ("Who wrote Romeo and Juliet?", "shakespeare"),
    ("Who painted the Mona Lisa?", "vinci"),
    ("Which ocean is the largest?", "pacific"),
    ("Which gas do plants take from the air?", "carbon"),
    ("What language is spoken in Brazil?", "portuguese"),
    ("What is the highest mountain on Earth?", "everest"),
)

BULK_PROMPTS = tuple(
    f"Write a long product description for a {colour} {thing}."
    for thing in ("kettle", "bicycle", "lamp", "backpack", "chair", "notebook")
    for colour in ("red", "green", "yellow")
)

PARITY_PROMPTS = (
    *CHAT_PROMPTS,
    *(question for question, _ in EVAL_QUESTIONS[::3]),
    "Write a Python function that reverses a string.",
    "A crate holds 24 bottles. How many bottles are in 17 crates? Show your steps.",
    "Translate into German: The train leaves at seven.",
    "Écris une phrase sur la pluie.",
    'Return JSON with the keys "city" and "country" for Lisbon.',
    "Continue the sequence: 2, 3, 5, 7, 11,",
    "Summarise this: The depot opened in May. It moves parcels from arriving trucks straight to "
    "departing ones, so it stores almost nothing and needs a third of the usual floor space.",
    "List three differences between a river and a canal.",
)
