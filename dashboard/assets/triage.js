// The dialog that accepts or reopens an alert.
(() => {
  const set = (id, props) => dash_clientside.set_props(id, props);
  let decision = null;

  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-alert]");
    if (!button) return;
    const { alert, project, summary } = button.dataset;
    decision = { alert, project, accepted: button.dataset.action === "accept" };
    set("triage-summary", { children: summary });
    set("triage-note", { value: "" });
    set("triage-error", { children: "" });
    set("triage-save", { children: decision.accepted ? "Accept alert" : "Reopen alert" });
    set("triage", { opened: true, title: decision.accepted ? "Accept this change?" : "Reopen this alert?" });
  });

  async function send(note, token) {
    const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
    try {
      const response = await fetch("triage", { method: "POST", headers, body: JSON.stringify({ ...decision, note }) });
      return response.ok ? null : await response.text();
    } catch {
      return "The dashboard did not answer. Check that it still runs, then try again.";
    }
  }

  window.dash_clientside = window.dash_clientside || {};
  window.dash_clientside.triage = {
    async save(_, note, token) {
      set("triage-save", { loading: true });
      const problem = await send(note ?? "", token);
      set("triage-save", { loading: false });
      if (problem) return set("triage-error", { children: problem });
      set("triage", { opened: false });
      set("stamp", { data: Date.now() });
      const message = decision.accepted ? "Accepted. It is now listed under Accepted." : "Reopened.";
      set("notices", { sendNotifications: [{ id: String(Date.now()), action: "show", message }] });
    },

    cancel: () => false,
  };
})();
