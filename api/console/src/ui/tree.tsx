// Draws a tree as rows, oldest first, with its lines in a margin.

import type { ComponentChildren, VNode } from "preact";

export interface TreeNode {
  id: string;
  content: ComponentChildren;
  /** The class of its dot. */
  style: string;
  /** Drawn one lane further in. */
  branches: TreeNode[];
  /** Drawn in the same lane, below the branches. */
  next?: TreeNode;
}

interface Point {
  x: number;
  y: number;
}

const ROW_HEIGHT = 56;
const LANE_WIDTH = 22;

/** A line that goes down from `from`, and turns right if `to` is in another lane. */
const line = (from: Point, to: Point) =>
  `M${from.x} ${from.y}${from.x === to.x ? `V${to.y}` : `V${to.y - 14}q0 14 14 14H${to.x}`}`;

export function Tree({ root }: { root: TreeNode }) {
  const rows: VNode[] = [];
  const lines: VNode[] = [];
  const dots: VNode[] = [];
  let width = 0;
  function addLane(first: TreeNode, x: number, from?: Point) {
    width = Math.max(width, x + LANE_WIDTH);
    for (let node: TreeNode | undefined = first; node; node = node.next) {
      const here = { x, y: (rows.length + 0.5) * ROW_HEIGHT };
      if (from) lines.push(<path d={line(from, here)} />);
      dots.push(<circle class={node.style} cx={here.x} cy={here.y} r={5.5} />);
      rows.push(
        <li key={node.id} style={{ paddingLeft: `${x + 16}px`, height: `${ROW_HEIGHT}px` }}>
          {node.content}
        </li>,
      );
      for (const branch of node.branches) addLane(branch, x + LANE_WIDTH, here);
      from = here;
    }
  }
  addLane(root, LANE_WIDTH);
  return (
    <div class="card scroll tree">
      <svg width={width} height={rows.length * ROW_HEIGHT} aria-hidden="true">
        {lines}
        {dots}
      </svg>
      <ol>{rows}</ol>
    </div>
  );
}
