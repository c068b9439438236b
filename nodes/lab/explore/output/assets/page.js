// Lists the failures that pages.py gives.
const LINKS = { html: "Open its packets and events", toml: "Its scenario" };

function failureSection({ kind, runs, text, also, faults, replay, repeats, files }, index) {
  const links = files.map((name) => Object.assign(element("a", "", LINKS[name.split(".").at(-1)]), { href: encodeURIComponent(name) }));
  return element("section", "",
    element("h2", "", `Failure ${index + 1}: ${kind}`, element("span", "hint", `, in ${countOf(runs, "run")}`)),
    element("pre", "", text),
    ...also.map((other) => element("pre", "hint", `Also: ${other}`)),
    element("p", "", faults.length ? `It takes: ${faults.join("; ")}` : "It takes no fault."),
    repeats === false ? element("p", "", "The replay passed, so its page shows a run that did not fail.") : "",
    element("p", "", ...links),
    replay && copyLine(replay));
}

openPage(() => {
  byId("failures").append(
    data.stopped && element("p", "", `Not all was tried, since ${data.stopped}.`),
    ...(data.failures.length ? data.failures.map(failureSection) : [element("p", "", "No run failed.")]));
});
