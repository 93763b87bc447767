// Runs inside the sandbox, before the tool. Its value starts the tool, and gives [result, error, log].
(() => {
  const MAX_TEXT = 65536;
  const { stringify } = JSON;
  const evaluate = eval;
  const outcome = ["", "Its promise never settled.", ""];
  let reserve = new ArrayBuffer(131072); // given up so that running out of memory can be reported

  const shown = (value) => {
    try {
      return typeof value === "object" && !(value instanceof Error) ? stringify(value) : String(value);
    } catch {
      return `[${typeof value}]`;
    }
  };
  const clipped = (text) => text.slice(0, MAX_TEXT).toWellFormed();
  const log = (...values) => {
    if (outcome[2].length < MAX_TEXT) outcome[2] = clipped(`${outcome[2]}${values.map(shown).join(" ")}\n`);
  };
  globalThis.console = { log, info: log, warn: log, error: log, debug: log };

  // Each codec goes between its text and a string of one character for each byte.
  const utf8 = {
    read: (text) => unescape(encodeURIComponent(text.toWellFormed())),
    write: (bytes) => decodeURIComponent(escape(bytes)),
  };
  const hex = {
    read: (text) => text.replace(/../g, (pair) => String.fromCharCode(parseInt(pair, 16))),
    write: (bytes) => bytes.replace(/./gs, (byte) => byte.charCodeAt(0).toString(16).padStart(2, "0")),
  };
  const codecs = { utf8, "utf-8": utf8, hex, base64: { read: atob, write: btoa } };
  const codec = (name = "utf8") => {
    if (!Object.hasOwn(codecs, name)) throw new TypeError(`Buffer knows utf8, hex and base64, not ${name}.`);
    return codecs[name];
  };
  globalThis.Buffer = class Buffer extends Uint8Array {
    static from(value, encoding) {
      if (typeof value !== "string") return new Buffer(value);
      return super.from(codec(encoding).read(value), (byte) => byte.charCodeAt(0));
    }
    static byteLength(text, encoding) {
      return codec(encoding).read(text).length;
    }
    toString(encoding) {
      return codec(encoding).write(Array.from(this, (byte) => String.fromCharCode(byte)).join(""));
    }
  };

  const fail = (error, source) => {
    reserve = null;
    // With no memory left even for an error, the engine throws null.
    if (error === null) outcome[1] = "InternalError: out of memory";
    else outcome[1] = clipped(shown(error) + (error instanceof Error ? where(error, source) : ""));
  };
  const where = (error, source) => {
    const [, line] = /<input>:(\d+)/.exec(error.stack) ?? [];
    // An unfinished tool is found to be so only in the line that start() adds to it.
    return line ? ` (near line ${Math.min(line, source.trimEnd().split("\n").length)})` : "";
  };

  async function start(source, input) {
    try {
      const run = evaluate(`${source}\n;typeof run === "function" ? run : undefined`);
      if (!run) throw "The tool must define a function run(input).";
      const result = stringify(await run(input));
      if (result === undefined) throw "run(input) must return a JSON value, and returned nothing.";
      [outcome[0], outcome[1]] = [result, ""];
    } catch (error) {
      fail(error, source);
    }
  }
  return (source, input) => (start(source, input), outcome);
})();
