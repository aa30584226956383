// Uses a sandbox as an agent does, through the version of E2B's JavaScript SDK that the argument names.
// Between its calls, the `torpor` command puts the sandbox's VM to sleep. The SDK must never notice.

const assert = require('node:assert/strict')
const { execFileSync } = require('node:child_process')
const { randomBytes } = require('node:crypto')
const { Sandbox, NotFoundError, TimeoutError } = require(`${process.env.SDK_MODULES}/node_modules/${process.argv[2]}`)

const LONG = { timeoutMs: 3_600_000 }
const METADATA = { job: 'a=b & c' }

function putToSleep(sandbox) {
  execFileSync(process.env.TORPOR, ['hibernate', sandbox.sandboxId], { stdio: 'pipe' })
}

async function commands(sandbox) {
  const run = (line, options) => sandbox.commands.run(line, { ...LONG, ...options })
  assert.equal((await run('echo $GREETING $OWN; whoami; pwd', { envs: { OWN: 'there' } })).stdout, 'hello there\nuser\n/home/user\n')
  assert.equal((await run('whoami', { user: 'root' })).stdout, 'root\n')
  await assert.rejects(run('echo why >&2; exit 3'), { exitCode: 3, stderr: 'why\n' })
  await assert.rejects(run('sleep 3600', { timeoutMs: 1000 }), TimeoutError)

  const reader = await run('cat', { background: true, stdin: true })
  await reader.disconnect()
  putToSleep(sandbox)
  assert.ok((await sandbox.commands.list()).some((process) => process.pid === reader.pid))
  const again = await sandbox.commands.connect(reader.pid, LONG)
  await sandbox.commands.sendStdin(reader.pid, 'typed')
  await sandbox.commands.closeStdin(reader.pid)
  assert.equal((await again.wait()).stdout, 'typed')

  const sleeper = await run('sleep 3600', { background: true })
  assert.ok(await sleeper.kill())
  await assert.rejects(sleeper.wait(), { exitCode: 137 })
}

async function terminals(sandbox) {
  const shown = []
  const terminal = await sandbox.pty.create({ rows: 24, cols: 80, onData: (data) => shown.push(data), ...LONG })
  putToSleep(sandbox)
  await sandbox.pty.resize(terminal.pid, { rows: 31, cols: 101 })
  await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
  await terminal.wait()
  assert.match(Buffer.concat(shown).toString(), /31 101/)
}

async function files(sandbox) {
  const odd = "dir/it's $(odd) é.txt"
  assert.equal((await sandbox.files.write(odd, 'text')).path, `/home/user/${odd}`)
  putToSleep(sandbox)
  let notice
  const noticed = new Promise((resolve) => (notice = resolve))
  const watch = await sandbox.files.watchDir('dir', notice, LONG)
  const content = randomBytes(3_000_000)
  await sandbox.files.write('dir/blob', new Blob([content]))
  assert.equal((await noticed).name, 'blob')
  await watch.stop()
  assert.ok(content.equals(await sandbox.files.read('dir/blob', { format: 'bytes' })))

  await sandbox.files.write([{ path: 'dir/empty', data: '' }, { path: 'dir/deep/b', data: '22' }])
  assert.equal(await sandbox.files.read('dir/empty'), '')
  assert.equal((await sandbox.files.rename('dir/deep/b', 'dir/deep/moved')).size, 2)
  const listed = await sandbox.files.list('dir', { depth: 2 })
  assert.deepEqual(listed.map((entry) => entry.name), ['blob', 'deep', 'moved', 'empty', "it's $(odd) é.txt"])
  assert.equal((await sandbox.files.getInfo(odd)).owner, 'user')
  assert.equal(await (await fetch(await sandbox.downloadUrl(odd))).text(), 'text')
  await sandbox.files.remove('dir/deep')
  await assert.rejects(sandbox.files.read('dir/deep/moved'), NotFoundError)
}

async function listed(state) {
  const pages = Sandbox.list({ query: { metadata: METADATA, state: [state] }, limit: 1 })
  const found = []
  while (pages.hasNext) {
    found.push(...(await pages.nextItems()).map((info) => info.sandboxId))
  }
  return found
}

async function lifecycle(sandbox) {
  assert.equal((await sandbox.getMetrics()).at(-1).memTotal, 512 << 20)
  await sandbox.pause()
  assert.equal(await sandbox.isRunning(), false)
  assert.deepEqual(await listed('paused'), [sandbox.sandboxId])
  sandbox = await Sandbox.connect(sandbox.sandboxId, LONG)
  await sandbox.setTimeout(LONG.timeoutMs)

  const snapshot = await sandbox.createSnapshot()
  const others = sandbox.fork ? await sandbox.fork(LONG) : []
  await sandbox.kill()
  assert.equal(await sandbox.isRunning(), false)
  others.push(await Sandbox.create(snapshot.snapshotId, { metadata: METADATA, ...LONG }))
  assert.deepEqual(await listed('running'), others.map((other) => other.sandboxId).reverse())
  for (const other of others) {
    assert.ok(await other.files.exists('dir/blob'))
    await other.kill()
  }
  assert.ok(await Sandbox.deleteSnapshot(snapshot.snapshotId))
}

async function main() {
  const sandbox = await Sandbox.create({ envs: { GREETING: 'hello' }, metadata: METADATA, ...LONG })
  for (const part of [commands, terminals, files, lifecycle]) {
    await part(sandbox)
  }
  console.log('all is well')
}

main()
