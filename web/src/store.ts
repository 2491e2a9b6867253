/** State that tells each view when a key that it draws from has changed. */
export class Store<State extends object> {
  private watchers = new Set<{ keys: (keyof State)[]; run: () => void }>();

  constructor(public now: State) {}

  set(changes: Partial<State>) {
    const before = this.now;
    const after = { ...before, ...changes };
    this.now = after;
    for (const { keys, run } of [...this.watchers]) {
      if (keys.some((key) => before[key] !== after[key])) run();
    }
  }

  on(keys: (keyof State)[], run: () => void) {
    this.watchers.add({ keys, run });
  }

  /** Like `on`, but also runs at once. */
  show(keys: (keyof State)[], run: () => void) {
    this.on(keys, run);
    run();
  }
}
