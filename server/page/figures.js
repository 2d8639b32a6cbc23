// The tiles and the table of ranks. Both take the latest polls, oldest first, and whether the last still holds.

function drawTiles(polls, live) {
  const s = polls.at(-1);
  const now = (text) => (live ? text : "–");
  const rate = (perSecond) => now(perSecond === null ? "–" : short(perSecond)); // the first poll has none
  const drafts = s.drafted_tokens ? `, ${percent(s.accepted_tokens / s.drafted_tokens)} of drafts kept` : "";
  document.title = `shunt · ${s.model}`;
  show("model", s.model);
  show("about", [s.version, live && `up ${duration(s.uptime_seconds)}`].filter(Boolean).join(" · "));
  show("output-rate", rate(s.outputRate));
  show("output-note", `${short(s.output_tokens)} in all${drafts}`);
  show("prompt-rate", rate(s.promptRate));
  show("prompt-note", `${short(s.prompt_tokens)} in all`);
  show("running", now(short(s.running)));
  show("waiting", now(short(s.waiting)));
  show("queue-note", `${short(s.max_running)} may run, ${short(s.preemptions)} preempted`);
  show("cache", now(percent(s.cache_usage)));
  const found = ({ cached_tokens: tokens }) => percent(tokens / (s.prompt_tokens || 1));
  const tiers = s.tiers.map((t) => `; ${found(t)} ${t.name === "disk" ? "on disk" : "in host memory"}, which holds ${bytes(t.used_bytes)}`);
  show("cache-note", `${found(s)} of prompt tokens found in it${tiers.join("")}`);
  $("transfers-note").hidden = !s.transfers;
  if (s.transfers) show("transfers-note", describeTransfers(s.transfers));
  drawLine("output-line", polls.flatMap((p) => p.outputRate ?? []));
  drawLine("prompt-line", polls.flatMap((p) => p.promptRate ?? []));
  drawLine("queue-line", polls.map((p) => p.running + p.waiting));
  drawLine("cache-line", polls.map((p) => p.cache_usage), 1);
}

function describeTransfers(t) {
  const overRDMA = percent(t.rdma_bytes / (t.sent_bytes + t.received_bytes || 1));
  const out = `${short(t.handed)} handed over (${bytes(t.sent_bytes)}), ${short(t.held)} waiting, ${short(t.expired)} expired`;
  return `${out}; ${short(t.taken)} taken over (${bytes(t.received_bytes)}), ${short(t.failed)} failed; ${overRDMA} over RDMA`;
}

function drawLine(id, values, top = Math.max(...values) || 1) {
  const points = values.map((value, i) => [(100 * i) / Math.max(1, values.length - 1), 97 - (85 * value) / top]).join(" ");
  const [area, line] = $(id).children;
  area.setAttribute("points", `0,100 ${points} ${values.length > 1 ? 100 : 0},100`);
  line.setAttribute("points", points);
}

const where = (rank) => [rank.device, rank.host].filter(Boolean).join(" on ");

function drawRanks(polls, live) {
  const s = polls.at(-1);
  show("balance", describeBalance(s));
  const rows = s.ranks.map((r, index) => {
    const health = live ? r.health : "unknown";
    const bar = element("span", "bar");
    bar.style.setProperty("--fill", `${50 * r.imbalance}%`);
    const cells = [
      index, element("span", `badge ${health}`, health), where(r), r.transport || "none",
      r.slots, short(r.tokens), duration(r.waited_seconds), bytes(r.sent_bytes), r.recoveries,
      r.health === "lost" ? "–" : element("span", "", bar, times(r.imbalance)),
    ];
    return element("tr", "", ...cells.map((cell) => element("td", "", cell)));
  });
  $("ranks").replaceChildren(...rows);
}

function describeBalance({ ranks, imbalance, expert_moves: moves }) {
  if (!ranks.some((r) => r.transport && r.expert_tokens > 0)) return "";
  const busiest = ranks.reduce((most, r) => (r.imbalance > most.imbalance ? r : most));
  return `The busiest is rank ${ranks.indexOf(busiest)} (${where(busiest)}), with ${times(busiest.imbalance)} the average load. ` +
    `Layer by layer, the busiest has ${times(imbalance)}. ${count(moves, "expert")} moved.${describeBorrowing(ranks)}`;
}

// A GPU that borrows is rank 0, and its host rank 1.
function describeBorrowing([{ borrowed_tokens: borrowed }, host]) {
  return borrowed > 0 ? ` The GPU has borrowed ${percent(borrowed / (borrowed + host.expert_tokens))} of the CPU's work.` : "";
}
