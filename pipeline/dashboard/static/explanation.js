// The card that shows an explanation, and asks for one.

import { getJson } from "./api.js";
import { createBars } from "./bars.js";
import { createCard, createPlaceholder, html, render } from "./dom.js";

/** `onExplained(time)` runs once the server has the requested explanation. */
export function createExplanationCard(onExplained) {
  const button = html("button", { hidden: "", onclick: requestExplanation });
  const failure = html("p.bad", { role: "alert" });
  const card = createCard("reasons", "Why", [button], [failure]);
  let request;

  async function requestExplanation() {
    const { path, query } = request;
    button.disabled = true;
    render(failure);
    try {
      await getJson([...path, "explanation"], query);
      onExplained(query.at);
    } catch (error) {
      render(failure, `No explanation: ${error.message}`);
    }
    button.disabled = false;
  }

  /** `nextRequest` has the `path` and `query` of the prediction on display, unless that is explained. */
  function show({ caption, rows, note }, nextRequest) {
    button.hidden = !(request = nextRequest);
    render(button, button.disabled ? "Explaining…" : "Explain this forecast");
    render(card.caption, caption);
    render(card.body, rows ? [createBars(rows), html("p.note", {}, note)] : createPlaceholder("Not explained yet."));
  }
  return { element: card.element, show };
}
