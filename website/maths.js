// Reads a JSON list of {tex, display} from standard input, and writes {html} or {error} for each.
const fs = require("node:fs");
const katex = require("katex");

function render({ tex, display }) {
  try {
    return { html: katex.renderToString(tex, { displayMode: display, strict: false }) };
  } catch (error) {
    return { error: error.message };
  }
}

process.stdout.write(JSON.stringify(JSON.parse(fs.readFileSync(0, "utf8")).map(render)));
