"use strict";
// Everything from a run or a capture enters the page as text nodes, never as markup.
const COPIED_MS = 2000;
const byId = (id) => document.getElementById(id);
const counted = (number, digits = 0) => number.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const countOf = (number, noun) => `${counted(number)} ${noun}${number === 1 ? "" : "s"}`;
const clamp = (value, low, high) => Math.max(Math.min(value, high), low);
let data;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// The first index at which a sorted array holds this value or a greater one.
function bisect(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

function copyOnClick(button, text) {
  const label = button.textContent;
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text());
    } catch {
      // Pages that come over plain HTTP have no clipboard object.
      const field = document.body.appendChild(element("textarea", "", text()));
      field.select();
      const copied = document.execCommand("copy");
      field.remove();
      button.focus();
      if (!copied) return prompt("Copy this:", text());
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = label), COPIED_MS);
  };
  return button;
}

const copyLine = (text) => element("div", "filter", element("code", "", text), copyOnClick(element("button", "copy", "Copy"), () => text));

async function unpack(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

// Unpacks what document.py packed, and starts the page.
async function openPage(start) {
  const text = async (id) => new TextDecoder().decode(await unpack(byId(id).textContent));
  try {
    data = JSON.parse(await text("data"));
    if (byId("plotly").textContent) document.head.append(element("script", "", await text("plotly")));
    byId("headline").textContent = data.headline;
    Object.assign(byId("verdict"), { textContent: data.verdict, className: data.tone });
    copyOnClick(byId("copy-link"), () => new URL(address(), location).href);
    await start();
  } catch (error) {
    Object.assign(byId("verdict"), { textContent: `This page is damaged, or the browser is too old for it (${error.message})`, className: "error" });
    throw error;
  } finally {
    document.body.removeAttribute("aria-busy");
  }
}
