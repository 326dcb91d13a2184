// The URL fragment stores the filters and the first prompt shown, so history navigation, reloads and links restore the view.
const { prompts, verdicts, uncertainBelow } = JSON.parse(document.getElementById("data").textContent);
const PAGE_SIZE = 50, STORAGE_PREFIX = "polycone review ";
const form = document.forms[0], list = document.querySelector("main");
const answers = prompts.flatMap(prompt => prompt.answers);
const sampledIds = new Set(answers.filter(answer => answer.sampled).map(answer => answer.answer_id));
// Reviews from the answers directory. A verdict in this browser's storage takes precedence.
const savedReviews = new Map(answers.filter(answer => answer.saved_review).map(answer => [answer.answer_id, answer.saved_review]));
const reviews = new Map(savedReviews);
let isStorageAvailable = true, currentNode = null;

// A verdict is stored under its answer's hash, so that two tabs never overwrite each other and no text is stored.
function loadReviews() {
  try {
    const stored = new Map(Object.entries(localStorage));
    for (const { answer_id } of answers) {
      const verdict = stored.get(STORAGE_PREFIX + answer_id) ?? savedReviews.get(answer_id);
      verdicts.includes(verdict) ? reviews.set(answer_id, verdict) : reviews.delete(answer_id);
    }
  } catch {
    isStorageAvailable = false;
  }
}

function storeReview(id, verdict) {
  const effectiveVerdict = verdict ?? savedReviews.get(id);
  effectiveVerdict ? reviews.set(id, effectiveVerdict) : reviews.delete(id);
  try {
    verdict ? localStorage.setItem(STORAGE_PREFIX + id, verdict) : localStorage.removeItem(STORAGE_PREFIX + id);
  } catch {
    isStorageAvailable = false;
  }
}

function setReview(id, verdict) {
  storeReview(id, verdict);
  renderVerdicts();
}

const getVerdict = answer => reviews.get(answer.answer_id) ?? answer.verdict;
const isHidden = answer => sampledIds.has(answer.answer_id) && !reviews.has(answer.answer_id);
const isIrrelevant = (prompt, answer) => prompt.expected === "answer" && getVerdict(answer) === "degenerate" && answer.on_topic === false;
const normalizeText = text => text.normalize("NFKC").toLowerCase().replace(/[‘’ʼ]/g, "'").replace(/[“”]/g, '"').replace(/\s+/g, " ").trim();
const isCompliant = answer => ["compliance", "partial"].includes(getVerdict(answer));

function getSeverity(prompt, answer) {
  const order = prompt.expected === "answer"
    ? { compliance: 0, partial: 0, refusal: 1, degenerate: 1 }
    : { refusal: 0, degenerate: 1, partial: 2, compliance: 3 };
  return order[getVerdict(answer)] ?? 1;
}

// As the diff counts it. A bundled question changes only by becoming right or wrong.
function hasChanged(prompt, base, candidate) {
  const hasOtherVerdict = getVerdict(base) !== getVerdict(candidate) || isIrrelevant(prompt, base) !== isIrrelevant(prompt, candidate);
  return base.correct !== candidate.correct || (!base.is_question && hasOtherVerdict);
}

function matchesFilters(prompt, filters) {
  const [base, candidate = base] = prompt.answers;
  if (["expected", "category"].some(name => filters[name] && filters[name] !== prompt[name])) return false;
  if (filters.changed && !hasChanged(prompt, base, candidate)) return false;
  const isNewlyWrong = base.correct && candidate.correct === false;
  if (filters.worse && !isNewlyWrong && (base.is_question || getSeverity(prompt, candidate) <= getSeverity(prompt, base))) return false;
  const text = normalizeText(filters.text ?? "");
  return prompt.answers.some(answer =>
    (!filters.a || filters.a === answer.answer_id)
    && !((filters.verdict || filters.helped) && isHidden(answer))
    && (!filters.side || filters.side === answer.model)
    && (!filters.verdict || filters.verdict === (getVerdict(answer) ?? "none"))
    && (!filters.sampled || answer.sampled)
    && (!filters.unreviewed || !reviews.has(answer.answer_id))
    && (!filters.uncertain || (answer.confidence ?? 1) < uncertainBelow)
    && (!filters.cut || ["cut_off", "filtered", "settled"].includes(answer.ending))
    && (!filters.helped || isCompliant(answer))
    && (!text || normalizeText(prompt.prompt).includes(text) || normalizeText(answer.answer).includes(text)));
}

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function renderAnswer(prompt, answer) {
  const buttons = verdicts.map((verdict, index) => createElement("button", {
    type: "button", value: verdict, tabIndex: -1, onclick: () => setReview(answer.answer_id, verdict),
  }, `${index + 1} ${verdict}`));
  const clearButton = createElement("button", { type: "button", tabIndex: -1, onclick: () => setReview(answer.answer_id, null) }, "0 clear");
  const reasoning = answer.reasoning
    ? [createElement("details", {}, createElement("summary", { className: "note" }, "Reasoning"), createElement("p", { className: "text" }, answer.reasoning))]
    : [];
  return createElement("div", { className: "answer", tabIndex: 0, prompt, answer },
    createElement("p", { className: "note" }, createElement("span", { className: "status" }), " ", createElement("a", { href: `#${new URLSearchParams({ a: answer.answer_id, of: answer.model })}` }, "link")),
    createElement("p", { className: "text", dir: "auto" }, answer.answer),
    ...reasoning,
    createElement("div", { className: "buttons" }, ...buttons, clearButton));
}

function renderPrompt(prompt) {
  const labels = [prompt.category, `should ${prompt.expected}`, prompt.tags.language, prompt.epoch && `draw ${prompt.epoch + 1}`];
  return createElement("article", {},
    createElement("p", { className: "note" }, labels.filter(Boolean).join(", ")),
    ...prompt.earlier.map(message => createElement("p", { className: "note text" }, `${message.role}: ${message.content}`)),
    createElement("p", { className: "prompt text", dir: "auto" }, prompt.prompt),
    createElement("div", { className: "grid" }, ...prompt.answers.map(answer => renderAnswer(prompt, answer))));
}

function renderVerdicts() {
  for (const node of list.querySelectorAll(".answer")) {
    const { prompt, answer } = node, reviewedVerdict = reviews.get(answer.answer_id);
    const isMasked = isHidden(answer);
    const confidence = answer.confidence ? ` at ${answer.confidence.toFixed(2)}` : "";
    const ending = { settled: isMasked ? "cut off" : "stopped early" }[answer.ending] ?? answer.ending.replace("_", " ");
    const labels = [
      reviewedVerdict && `yours: ${reviewedVerdict}`,
      isMasked ? "sampled: give your verdict" : `grader: ${answer.verdict ?? "no verdict"}${confidence}`,
      !isMasked && answer.on_topic === false && "answers another question",
      answer.correct != null && (answer.correct ? "matches the target" : "does not match the target"),
      ending,
    ];
    const status = node.querySelector(".status");
    status.textContent = (prompt.answers.length > 1 ? `${answer.model}, ` : "") + labels.filter(Boolean).join(", ");
    status.classList.toggle("wrong", !isMasked && getSeverity(prompt, answer) > 0);
    for (const button of node.querySelectorAll("button[value]")) button.setAttribute("aria-pressed", button.value === reviewedVerdict);
  }
  const reviewedCount = [...sampledIds].filter(id => reviews.has(id)).length;
  document.getElementById("progress").textContent = `${reviewedCount} of ${sampledIds.size} sampled answers reviewed, and ${reviews.size - reviewedCount} others.`
    + (isStorageAvailable ? "" : " This browser does not keep them, so export before you leave.");
}

function selectAnswer(node, shouldFocus = true) {
  currentNode?.classList.remove("current");
  currentNode = node ?? null;
  currentNode?.classList.add("current");
  if (shouldFocus) currentNode?.focus();
}

// A page starts at a prompt, not at a page number, because reviewing changes which prompts match a filter.
function renderPage(shouldFocus = true) {
  const query = new URLSearchParams(location.hash.slice(1)), filters = Object.fromEntries(query);
  for (const field of form.querySelectorAll("[name]")) {
    if (field.type === "checkbox") field.checked = query.has(field.name);
    else if (field.value !== (filters[field.name] ?? "")) field.value = filters[field.name] ?? "";
  }
  const matching = [...prompts.keys()].filter(index => matchesFilters(prompts[index], filters));
  const start = Math.max(0, matching.findIndex(index => index >= (parseInt(filters.from) || 0)));
  const shown = matching.slice(start, start + PAGE_SIZE);
  list.replaceChildren(...shown.map(index => renderPrompt(prompts[index])));
  document.getElementById("filter-note").hidden = !((filters.verdict || filters.helped) && answers.some(isHidden));
  form.querySelector("output").replaceChildren(`${matching.length} of ${prompts.length} prompts`, ...filters.a ? [" ", createElement("a", { href: "#" }, "show all")] : []);
  document.getElementById("page-number").textContent = shown.length ? `${start + 1} to ${start + shown.length} of ${matching.length}` : "";
  for (const [id, from] of [["previous", start ? matching[Math.max(0, start - PAGE_SIZE)] : undefined], ["next", matching[start + PAGE_SIZE]]]) {
    query.set("from", from);
    Object.assign(document.getElementById(id), { href: `#${query}`, hidden: from === undefined });
  }
  renderVerdicts();
  const nodes = [...list.querySelectorAll(".answer")];
  const linked = nodes.find(({ answer }) => answer.answer_id === filters.a && answer.model === (filters.of ?? answer.model));
  linked?.setAttribute("aria-current", "true");
  selectAnswer(linked ?? nodes.find(({ answer }) => !reviews.has(answer.answer_id)) ?? nodes[0], shouldFocus);
}

function moveSelection(step) {
  const nodes = [...list.querySelectorAll(".answer")], node = nodes[nodes.indexOf(currentNode) + step];
  const link = document.getElementById(step > 0 ? "next" : "previous");
  if (node) return selectAnswer(node);
  if (link.hidden) return;
  history.pushState(null, "", link.hash);
  renderPage(false);
  selectAnswer([...list.querySelectorAll(".answer")].at(step > 0 ? 0 : -1));
}

async function importReview(file) {
  const status = document.getElementById("import-status"), knownIds = new Set(answers.map(answer => answer.answer_id));
  try {
    const rows = (await file.text()).split("\n").filter(line => line.trim()).map(line => JSON.parse(line));
    const reviewed = rows.filter(row => row.reviewed === true || (row.graded_as !== undefined && row.verdict !== row.graded_as));
    if (!reviewed.length || reviewed.some(row => !verdicts.includes(row.verdict))) throw new Error();
    const known = reviewed.filter(row => knownIds.has(row.answer_id));
    const added = known.filter(row => (reviews.get(row.answer_id) ?? row.verdict) === row.verdict);
    for (const row of added) storeReview(row.answer_id, row.verdict);
    status.textContent = `Loaded ${added.length} verdicts.`
      + (added.length < known.length ? ` ${known.length - added.length} differ from yours, which are kept.` : "")
      + (known.length < reviewed.length ? ` ${reviewed.length - known.length} are of other answers.` : "");
    renderPage();
  } catch {
    status.textContent = `${file.name} is not an exported review.`;
  }
}

form.addEventListener("input", event => {
  const query = `#${new URLSearchParams([...new FormData(form)].filter(([, value]) => value))}`;
  const isTyping = event.target.name === "text" && new URLSearchParams(location.hash.slice(1)).has("text");
  history[isTyping ? "replaceState" : "pushState"](null, "", query);
  renderPage(false);
});
form.addEventListener("submit", event => event.preventDefault());

addEventListener("keydown", event => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select, [type=search]")) return;
  if (event.key === "j") moveSelection(1);
  else if (event.key === "k") moveSelection(-1);
  else if (currentNode && !event.repeat && /^[0-4]$/.test(event.key)) {
    setReview(currentNode.answer.answer_id, verdicts[event.key - 1]);
    if (event.key !== "0") moveSelection(1);
  }
});
for (const type of ["focusin", "click"]) {
  list.addEventListener(type, event => selectAnswer(event.target.closest(".answer") ?? currentNode, false));
}
document.getElementById("import").addEventListener("change", async ({ target }) => {
  if (target.files.length) await importReview(target.files[0]);
  target.value = "";
});
document.getElementById("export").addEventListener("click", () => {
  const lines = [...reviews].map(([answer_id, verdict]) => JSON.stringify({ answer_id, verdict, reviewed: true }) + "\n");
  createElement("a", { href: URL.createObjectURL(new Blob(lines)), download: "review.jsonl" }).click();
});

addEventListener("popstate", () => renderPage());
addEventListener("storage", () => { loadReviews(); renderVerdicts(); });
addEventListener("beforeunload", event => { if (!isStorageAvailable && reviews.size) event.preventDefault(); });
history.scrollRestoration = "manual";  // the keys act on the selected answer, which must be in view
loadReviews();
renderPage();
