import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import globals from "globals";

export default defineConfig({
  files: ["edge/http/console/static/*.js"],
  extends: [js.configs.recommended],
  languageOptions: { globals: globals.browser },
  rules: {
    eqeqeq: ["error", "always", { null: "ignore" }],
    "no-unused-vars": ["error", { ignoreRestSiblings: true }], // destructuring is how a field is omitted
    "prefer-const": ["error", { destructuring: "all" }],
  },
});
