// Bundles src/ and styles/ into the Python package. With --check, only compares.
import { readFileSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { build } from "esbuild";

const licence = readFileSync("node_modules/uplot/LICENSE", "utf8").trim();
const banner = `/*! Built from web/: do not edit.\n\nIncludes uPlot, under this licence:\n\n${licence}\n*/`;

const { outputFiles } = await build({
  entryPoints: [
    { in: "src/main.ts", out: "page" },
    { in: "styles/page.css", out: "page" },
  ],
  outdir: "../src/opscope/report/html",
  banner: { js: banner, css: banner },
  bundle: true,
  minify: true,
  lineLimit: 500,
  target: ["chrome111", "firefox121", "safari16.4"],
  write: false,
});

for (const { path, text } of outputFiles) {
  if (!process.argv.includes("--check")) {
    writeFileSync(path, text);
  } else if (readFileSync(path, "utf8") !== text) {
    console.error(`${basename(path)} is out of date: run \`npm run build\` in web/`);
    process.exitCode = 1;
  }
}
