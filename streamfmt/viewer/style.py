"""The look of a page. Colours follow the text's own, so that the view suits a light or a dark notebook."""

#: For a file, which has the window to itself.
PAGE_STYLE = """
:root { color-scheme: light dark; }
body { max-width: 1500px; margin: 0 auto; padding: 28px 32px 48px; color: #1c2128; background: #fff; }
@media (prefers-color-scheme: dark) { body { color: #e3e7ec; background: #14171c; } }
"""

#: It reaches nothing outside the view.
STYLE = """
.sf-view {
  --line: color-mix(in srgb, currentColor 14%, transparent);
  --wash: color-mix(in srgb, currentColor 4%, transparent);
  --accent: #3b7ddd;
  font: 14px/1.45 system-ui, sans-serif; overflow-wrap: anywhere;
}
.sf-view * { box-sizing: border-box; scrollbar-width: thin; }
.sf-view h1 { margin: 0 0 2px; font-size: 21px; font-weight: 650; }
.sf-view h2 { margin: 26px 0 12px; font-size: 15px; font-weight: 650; }
.sf-view h3 { margin: 0; padding: 7px 12px; font-size: 12px; font-weight: 600; opacity: .65; }
.sf-view :is(code, .sf-shape) { font: 12px/1.7 ui-monospace, monospace; background: none; color: inherit; }
.sf-view code { display: block; overflow: hidden; white-space: nowrap; text-overflow: ellipsis; }
.sf-view .sf-shape { font-weight: 600; }
.sf-view .sf-note { font-size: 12px; opacity: .65; }
.sf-view .sf-columns {
  margin-top: 18px; max-height: 24em; overflow: auto; border: 1px solid var(--line); border-radius: 8px;
}
.sf-view table { width: 100%; margin: 0; border-collapse: collapse; table-layout: auto; font-size: 13px; }
.sf-view :is(th, td) { padding: 7px 12px; text-align: left; vertical-align: top; overflow-wrap: break-word; }
.sf-view th { font-size: 12px; font-weight: 600; background: var(--wash); white-space: nowrap; }
.sf-view td { border-top: 1px solid var(--line); }
.sf-view td:first-child { font-weight: 600; }
.sf-view .sf-grid { display: grid; gap: 14px; grid-template-columns: repeat(auto-fill, minmax(250px, 1fr)); }
.sf-view .sf-grid:not(:has(img)) { grid-template-columns: repeat(auto-fill, minmax(min(100%, 380px), 1fr)); }
.sf-view article { min-width: 0; overflow: hidden; border: 1px solid var(--line); border-radius: 8px; }
.sf-view figure { margin: 0 0 6px; }
.sf-view figure .sf-note { display: block; padding: 4px 12px 0; }
.sf-view img {
  display: block; width: 100%; height: 190px; margin: 0; object-fit: contain; background: var(--wash);
}
.sf-view img.sf-tiny { image-rendering: pixelated; }
.sf-view svg { display: block; width: 100%; height: 56px; stroke: var(--accent); background: var(--wash); }
.sf-view audio { display: block; width: 100%; height: 36px; margin-top: 6px; padding: 0 8px; }
.sf-view .sf-fields { max-height: 40em; overflow: auto; padding: 0 12px 10px; }
.sf-view dl { display: grid; grid-template-columns: fit-content(40%) minmax(0, 1fr); gap: 4px 10px; }
.sf-view :is(dl, ul) { margin: 0; }
.sf-view dt { float: none; width: auto; padding: 0; font: 12px/20px system-ui, sans-serif; opacity: .65; }
.sf-view dd { float: none; width: auto; margin: 0; padding: 0; }
.sf-view ul { padding: 0; list-style: none; }
.sf-view li + li { margin-top: 4px; padding-top: 4px; border-top: 1px solid var(--line); }
.sf-view .sf-text { max-height: 13em; overflow: auto; white-space: pre-wrap; }
.sf-view .sf-error { color: #d1453b; }
.sf-view .sf-class {
  padding: 1px 9px; border-radius: 10px; font-weight: 600;
  background: color-mix(in srgb, var(--accent) 18%, transparent);
}
"""
