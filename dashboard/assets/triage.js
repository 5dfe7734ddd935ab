// The dialog that accepts or reopens an alert.
(() => {
  const set = (id, props) => dash_clientside.set_props(id, props);
  let decision = null;
  let listed = [];

  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-alert]");
    if (!button) return;
    const { alert, project, summary } = button.dataset;
    decision = { alert, project, accepted: button.dataset.action === "accept" };
    set("triage-summary", { children: summary });
    listed = JSON.parse(button.dataset.kinds);
    const box = ({ kind, label, description }) => ({
      namespace: "dash_mantine_components",
      type: "Checkbox",
      props: { value: kind, label, description, mt: "xs" },
    });
    set("triage-kinds", { children: listed.map(box), value: listed.filter((one) => one.shown).map((one) => one.kind) });
    set("triage-note", { value: "" });
    set("triage-error", { children: "" });
    set("triage-save", { children: decision.accepted ? "Accept alert" : "Reopen alert" });
    set("triage", { opened: true, title: decision.accepted ? "Accept this change?" : "Reopen this alert?" });
  });

  async function send(note, token, ticked) {
    const kinds = listed.filter((one) => ticked.includes(one.kind));
    const body = JSON.stringify({ ...decision, note, kinds });
    const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
    try {
      const response = await fetch("triage", { method: "POST", headers, body });
      return response.ok ? null : await response.text();
    } catch {
      return "The dashboard did not answer. Check that it still runs, then try again.";
    }
  }

  window.dash_clientside = window.dash_clientside || {};
  window.dash_clientside.triage = {
    async save(_, note, token, ticked) {
      set("triage-save", { loading: true });
      const problem = await send(note ?? "", token, ticked ?? []);
      set("triage-save", { loading: false });
      if (problem) return set("triage-error", { children: problem });
      set("triage", { opened: false });
      set("stamp", { data: Date.now() });
      const rest = ticked.length < listed.length ? "The other kinds stay open." : "It is now listed under Accepted.";
      const message = decision.accepted ? `Accepted. ${rest}` : "Reopened.";
      set("notices", { sendNotifications: [{ id: String(Date.now()), action: "show", message }] });
    },

    cancel: () => false,
  };
})();
