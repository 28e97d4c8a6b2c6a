// Draws a Git patch.

import { type StructuredPatch, type StructuredPatchHunk, parsePatch } from "diff";
import { useMemo } from "preact/hooks";

import { Empty } from "./layout";

const MAX_LINES = 5000;
const MAX_LINE_LENGTH = 2000;
const LINE_CLASSES: Record<string, string> = { "+": "plus", "-": "minus", "\\": "meta" };

export function Patch({ text }: { text: string }) {
  const { files, isCut } = useMemo(() => firstFiles(text), [text]);
  if (!text) return <Empty>No change to show.</Empty>;
  return (
    <pre class="card patch" tabIndex={0}>
      {files.map((file, index) => (
        <File key={index} {...file} />
      ))}
      {isCut && <span class="cut">The rest of the patch is left out here.</span>}
    </pre>
  );
}

function firstFiles(text: string) {
  const files: StructuredPatch[] = [];
  let linesLeft = MAX_LINES;
  // Each file is parsed alone, because a patch that the API has cut short ends in a file that does not parse.
  for (const part of text.split(/(?<=\n)(?=diff --git )/)) {
    const file = linesLeft > 0 ? parseFile(part) : undefined;
    if (!file) return { files, isCut: true };
    linesLeft -= 1;
    const hunks: StructuredPatchHunk[] = [];
    for (const hunk of file.hunks) {
      if (linesLeft > 0) hunks.push({ ...hunk, lines: hunk.lines.slice(0, linesLeft) });
      linesLeft -= hunk.lines.length;
    }
    files.push({ ...file, hunks, isBinary: file.isBinary || part.includes("\nGIT binary patch\n") });
  }
  return { files, isCut: linesLeft < 0 };
}

function parseFile(part: string) {
  try {
    return parsePatch(part)[0];
  } catch {
    return undefined;
  }
}

function File(file: StructuredPatch) {
  const withoutPrefix = (name?: string) => name?.replace(/^[ab]\//, "");
  const remarks = [
    file.isCreate && "new",
    file.isDelete && "deleted",
    file.isRename && `renamed from ${withoutPrefix(file.oldFileName)}`,
    file.oldMode && file.newMode && `mode ${file.oldMode} → ${file.newMode}`,
    file.isBinary && "binary",
  ];
  return (
    <>
      <span class="file">
        <bdi>{withoutPrefix(file.isDelete ? file.oldFileName : file.newFileName)}</bdi>{" "}
        <small>{remarks.filter(Boolean).join(", ")}</small>
      </span>
      {file.hunks.map((hunk) => (
        <>
          <span class="meta">From line {file.isDelete ? hunk.oldStart : hunk.newStart}</span>
          {hunk.lines.map((line) => (
            <span class={LINE_CLASSES[line[0]]}>
              {line.slice(0, MAX_LINE_LENGTH)}
              {line.length > MAX_LINE_LENGTH && <em class="cut"> … {line.length - MAX_LINE_LENGTH} more characters</em>}
            </span>
          ))}
        </>
      ))}
    </>
  );
}
