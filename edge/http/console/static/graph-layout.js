// Lay out and render the knowledge graph as SVG: entities are nodes, and facts are edges.

import { createSvgElement } from "./dom.js";

const MAX_NODES = 40;
const ITERATION_COUNT = 300;
const MARGIN = { x: 70, y: 30 };
const RADIUS = 7;

const truncateText = (text, maxLength) => (text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text);

/** Nodes repel, links attract, and the step size decays per iteration. The initial spiral makes it deterministic. */
function computeForceLayout(nodes, links) {
  nodes.forEach((node, index) => Object.assign(node, { x: Math.sqrt(index) * Math.cos(index * 2.4), y: Math.sqrt(index) * Math.sin(index * 2.4) }));
  for (let iteration = 0; iteration < ITERATION_COUNT; iteration++) {
    const applyForce = (node, from, getStrength) => {
      const [x, y] = [node.x - from.x, node.y - from.y];
      const factor = getStrength(Math.max(Math.hypot(x, y), 0.01));
      node.dx += x * factor;
      node.dy += y * factor;
    };
    for (const node of nodes) {
      Object.assign(node, { dx: -0.7 * node.x, dy: -0.7 * node.y });
      for (const other of nodes) applyForce(node, other, (distance) => 1 / distance ** 2);
    }
    for (const { from, to } of links) {
      applyForce(from, to, (distance) => -0.4 * distance);
      applyForce(to, from, (distance) => -0.4 * distance);
    }
    for (const node of nodes) {
      const scale = Math.min(1, (0.3 * (1 - iteration / ITERATION_COUNT)) / (Math.hypot(node.dx, node.dy) || 1));
      node.x += node.dx * scale;
      node.y += node.dy * scale;
    }
  }
}

function scaleToAxis(nodes, axis, size) {
  const values = nodes.map((node) => node[axis]);
  const [minimum, range] = [Math.min(...values), Math.max(...values) - Math.min(...values)];
  for (const node of nodes) node[axis] = MARGIN[axis] + (size - 2 * MARGIN[axis]) * (range > 0.01 ? (node[axis] - minimum) / range : 0.5);
}

function renderLink({ from, to, relation, contradicted }) {
  const insetFraction = (RADIUS + 3) / (Math.hypot(to.x - from.x, to.y - from.y) || 1);
  const end = { x2: to.x - (to.x - from.x) * insetFraction, y2: to.y - (to.y - from.y) * insetFraction };
  return [
    createSvgElement("line", { x1: from.x, y1: from.y, ...end, "marker-end": "url(#arrow)", "stroke-dasharray": contradicted && "4 4" }),
    createSvgElement("text.relation", { x: (from.x + to.x) / 2, y: (from.y + to.y) / 2 }, truncateText(relation, 22)),
  ];
}

/** `width` is in pixels. `getEntityUrl(name)` returns the link target of an entity. */
export function renderGraph({ entities, edges }, { width, searchText, getEntityUrl }) {
  const entitiesById = new Map(entities.map((entity) => [entity.id, { ...entity }]));
  const maxNodes = Math.min(MAX_NODES, Math.round(width / 28));
  const visibleIds = new Set([...new Set(edges.flatMap((edge) => [edge.from, edge.to]))].filter((id) => entitiesById.has(id)).slice(0, maxNodes));
  const nodes = [...visibleIds].map((id) => entitiesById.get(id));
  const links = edges
    .filter((edge) => visibleIds.has(edge.from) && visibleIds.has(edge.to))
    .map((edge) => ({ ...edge, from: entitiesById.get(edge.from), to: entitiesById.get(edge.to) }));
  const height = Math.min(560, 160 + 22 * nodes.length);
  computeForceLayout(nodes, links);
  scaleToAxis(nodes, "x", width);
  scaleToAxis(nodes, "y", height);
  const renderNode = ({ name, x, y }) =>
    createSvgElement(
      searchText.toLowerCase().includes(name.toLowerCase()) ? "a.matched" : "a",
      { href: getEntityUrl(name) },
      createSvgElement("title", name),
      createSvgElement("circle", { cx: x, cy: y, r: RADIUS }),
      createSvgElement("text", { x, y: y + 22 }, truncateText(name, 20)),
    );
  const arrow = createSvgElement("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" }, createSvgElement("path", { d: "M0 0L8 4L0 8z" }));
  return createSvgElement("svg.graph", { viewBox: `0 0 ${width} ${height}`, "aria-label": "Entities and the facts between them" }, arrow, links.map(renderLink), nodes.map(renderNode));
}
