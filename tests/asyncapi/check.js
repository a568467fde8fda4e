// Prints the errors that the official parser finds in the AsyncAPI document on standard input.
const { Parser } = require("@asyncapi/parser");

new Parser().validate(require("fs").readFileSync(0, "utf8")).then((diagnostics) => {
  for (const { severity, path, message } of diagnostics) {
    if (severity === 0) console.log(`${path.join("/")}: ${message}`);
  }
});
