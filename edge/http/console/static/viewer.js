// Render an HTML report that the console has fetched. This frame's opaque origin denies it access to the API key.

addEventListener("message", ({ source, origin, data }) => {
  if (source !== parent || origin !== new URL(location).origin) return;
  document.write(data);
  document.close();
});
