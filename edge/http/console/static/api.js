// HTTP API client, authenticated with the saved API key. Paths are relative, so a reverse proxy may add a prefix.

const STORAGE_KEY = "moebus.key.v1";

const getSavedKey = () => sessionStorage.getItem(STORAGE_KEY) ?? localStorage.getItem(STORAGE_KEY);

export function saveKey(key, remember = false) {
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(STORAGE_KEY);
  if (key) (remember ? localStorage : sessionStorage).setItem(STORAGE_KEY, key);
}

/** Append `query` to `path`, omitting parameters with empty values. */
export function appendQuery(path, query = {}) {
  const text = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value || value === 0)));
  return text ? `${path}?${text}` : path;
}

/** A template tag that escapes each value as one segment of a path. */
export const encodePath = (parts, ...values) => String.raw({ raw: parts }, ...values.map(encodeURIComponent));

/** Throws an Error with the server's `message`, `param` and `status`. */
export async function callApi(method, path, { body, signal, headers = {}, key = getSavedKey() } = {}) {
  if (key) headers.authorization = `Bearer ${key}`;
  if (body) headers["content-type"] = "application/json";
  const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) }).catch((error) => {
    throw signal?.aborted ? error : new Error("moebus cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401 && key === getSavedKey()) dispatchEvent(new Event("unauthorized"));
  const errorBody = (await response.json().catch(() => ({}))).error;
  const message = errorBody?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { param: errorBody?.param, status: response.status });
}

export const getJson = async (path, query) => (await callApi("GET", appendQuery(path, query))).json();

export const sendJson = async (method, path, body) => (await callApi(method, path, { body })).json();

/** Download through `fetch`, because a plain link cannot send the authorization header. */
export async function downloadFile(path, name) {
  const href = URL.createObjectURL(await (await callApi("GET", path)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** The data of each server-sent event. */
export async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield line.slice(5).trim();
  }
}

export const listModelNames = async () => (await getJson("v1/models")).data.map((model) => model.id);
