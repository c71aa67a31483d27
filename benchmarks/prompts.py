"""Natural prompts for a small chat model, written for this benchmark."""

STACK = """class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

    def pop(self):
        if not self.items:
            raise IndexError("pop from an empty stack")
        return self.items.pop()

    def size(self):
        return len(self.items)
"""
AVERAGE = """def average_scores(path):
    totals = {}
    with open(path) as handle:
        for line in handle:
            name, score = line.strip().split(",")
            totals.setdefault(name, []).append(float(score))
    return {name: sum(scores) / len(scores) for name, scores in totals.items()}
"""
SEARCH = """function search(values, target) {
  var low = 0;
  var high = values.length - 1;
  while (low <= high) {
    var middle = Math.floor((low + high) / 2);
    if (values[middle] === target) return middle;
    if (values[middle] < target) low = middle + 1;
    else high = middle - 1;
  }
  return -1;
}
"""
FERRY = (
    "The island ferry runs three times a day in summer and once a day in winter. The crossing takes fifty minutes in "
    "calm weather. Bicycles travel free, but cars must be booked two days ahead, because the deck holds only twelve. "
    "When the wind rises above forty knots the harbour master cancels all sailings, and tickets stay valid for a week. "
    "The old boat will be replaced next spring by an electric one, which is quieter and carries twenty cars."
)
BEES = (
    "A honeybee colony survives the winter by clustering. The workers pack themselves around the queen and shiver "
    "their flight muscles to make heat, and those on the cold outside slowly trade places with those within. The "
    "cluster eats about twenty kilograms of honey before spring. Damp is a greater danger than cold, so beekeepers "
    "leave a small vent at the top of the hive and tilt it forward to let water drain."
)

WORKLOADS = {
    "code": [
        f"Rename the attribute items to data in this class, and show the whole class.\n\n```python\n{STACK}```",
        f"Add type hints to this function, and show the whole function.\n\n```python\n{AVERAGE}```",
        f"Rewrite this function with let instead of var.\n\n```javascript\n{SEARCH}```",
    ],
    "questions": [
        f"{FERRY}\n\nWhat are the rules for taking a car, and what happens in a storm?",
        f"{BEES}\n\nHow do the bees keep warm, and what do beekeepers do to help?",
    ],
    "summaries": [f"Summarize this in three sentences.\n\n{text}" for text in (FERRY, BEES)],
    "chat": ["What should I think about before getting a dog?", "Explain why the sky is blue."],
}

CHAT_QUESTIONS = [
    *WORKLOADS["chat"],
    "How can I get better at waking up early?",
    "What is the difference between a virus and a bacterium?",
    "Give me some ideas for a rainy weekend with two children.",
    "Why did the Roman Empire fall?",
    "I have a job interview tomorrow and I am nervous. Any advice?",
    "How does a refrigerator work?",
    "Write a short note thanking my neighbour for watering my plants.",
    "Is it better to rent or to buy a home?",
    "What do I need to bake a loaf of bread?",
    "Tell me about the moons of Jupiter.",
]
