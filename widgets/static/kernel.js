// The page's line to the kernel: commands and their answers, polling, and knowing when nobody is listening.

/** The page polls this long after the last activity, and again for as long as the kernel has work pending. */
const QUIET = 350;
/** A click that has had no answer for this long is reported. */
const PATIENCE = 2500;

export class Kernel {
  #model;
  #onSilence;
  #unanswered = new Map();
  #pollTimer = null;
  #silenceTimer = null;

  /**
   * @param {object} model anywidget's
   * @param {AbortSignal} signal
   * @param {(silence: "" | "slow" | "gone") => void} onSilence
   */
  constructor(model, signal, onSilence) {
    this.#model = model;
    this.#onSilence = onSilence;
    this.signal = signal;
    this.listen("msg:custom", (message) => this.#receive(message));
    // ipywidgets says this when the kernel restarts or stops, and also when a lost connection is back.
    this.listen("comm_live_update", () => {
      onSilence("gone");
      this.#poll();
    });
    signal.addEventListener("abort", () => [this.#pollTimer, this.#silenceTimer].forEach(clearTimeout));
    this.#pollLater();
  }

  listen(event, listener) {
    this.#model.on(event, listener);
    this.signal.addEventListener("abort", () => this.#model.off(event, listener));
  }

  /** Resolves once the kernel has carried the command out and sent what it changed. */
  command(message) {
    const ticket = Math.random();
    this.#silenceTimer ??= setTimeout(this.#onSilence, PATIENCE, "slow");
    this.#send({ ...message, ticket });
    return new Promise((resolve) => this.#unanswered.set(ticket, resolve));
  }

  /** Call this when a trait has changed. More may follow from one of the kernel's threads. */
  updated() {
    this.#pollLater();
  }

  #receive(message) {
    if (message.roll_call) this.#send({ shown: true });
    const resolve = this.#unanswered.get(message.answered);
    this.#unanswered.delete(message.answered);
    resolve?.();
    if (resolve || message.pending) this.#pollLater();
    clearTimeout(this.#silenceTimer);
    this.#silenceTimer = null;
    this.#onSilence("");
  }

  /** Colab delivers nothing that a thread sends. The kernel repeats, in its answer, what the page has missed. */
  #poll() {
    this.#send({ poll: true });
  }

  #pollLater() {
    clearTimeout(this.#pollTimer);
    this.#pollTimer = setTimeout(() => this.#poll(), QUIET);
  }

  #send(message) {
    try {
      this.#model.send({ ...message, heard: this.#model.get("_thread_updates") });
    } catch {
      this.#onSilence("gone");
    }
  }
}
